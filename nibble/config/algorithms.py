"""Defines each algorithm as a preset of settings, and finds the settings that an algorithm would ignore."""

import pickle
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from nibble.config.settings import Settings

# What differs from GRPO (arXiv 2402.03300), which is the settings' own defaults. Clipping acts only from an
# update's second gradient step, so an algorithm whose point is its clipping takes two.
_PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "grpo": {},
    "dr_grpo": {"loss": {"advantage": "centered", "normalize": "constant"}},  # arXiv 2503.20783
    "rloo": {"loss": {"advantage": "leave_one_out", "normalize": "constant"}},  # arXiv 2402.14740
    "dapo": {  # arXiv 2503.14476
        "loss": {"clip_high": 0.28, "normalize": "token", "overlong": 0.2},
        "batch": {"minibatches": 2, "drop_ties": True},
    },
    "gspo": {  # arXiv 2507.18071
        "loss": {"objective": "sequence_clip", "clip_low": 3e-4, "clip_high": 4e-4},
        "batch": {"minibatches": 2},
    },
    "cispo": {  # arXiv 2506.13585
        "loss": {"objective": "clipped_weight", "clip_high": 4.0, "normalize": "token"},
        "batch": {"minibatches": 2},
    },
    "ppo": {"loss": {"normalize": "token"}},  # arXiv 1707.06347
}


def with_preset(settings: Settings) -> Settings:
    """Returns the settings with the algorithm's preset filled in wherever the user gave no value."""
    filled = {}
    for name, values in _PRESETS[settings.algorithm].items():
        section = getattr(settings, name)
        unset = {key: value for key, value in values.items() if key not in section.model_fields_set}
        if settings.batch.prompts == 1:
            unset.pop("minibatches", None)
        filled[name] = section.model_copy(update=unset)
    return settings.model_copy(update=filled)


def algorithm_clashes(s: Settings) -> Iterator[tuple[str, str]]:
    """Yields (setting, problem) for each setting that the chosen algorithm, objective or LoRA rank cannot use."""
    usual = with_preset(Settings(algorithm=s.algorithm))

    def changed(section: str, *names: str) -> Iterator[str]:
        mine, theirs = getattr(s, section), getattr(usual, section)
        every = names or tuple(type(mine).model_fields)
        return (f"{section}.{name}" for name in every if getattr(mine, name) != getattr(theirs, name))

    clips = list(changed("loss", "clip_low", "clip_high"))
    if callable(s.loss.objective):
        for field in (*clips, *changed("loss", "max_weight")):
            yield field, "your own loss.objective decides this; remove it"
    elif s.batch.minibatches == 1:
        for field in clips:
            yield field, "nothing is clipped in an update's first gradient step; raise batch.minibatches"
    elif s.loss.objective == "clipped_weight" and "loss.clip_low" in clips:
        yield "loss.clip_low", "this objective clips its weight from above only; remove it"
    if s.algorithm == "ppo":
        for field in (*changed("loss", "advantage"), *changed("batch", "drop_ties")):
            yield field, "ppo takes its advantages from the critic, not from the group; remove it"
    else:
        for field in changed("critic"):
            yield field, f"{s.algorithm} has no critic; use algorithm='ppo' or remove this"
        if s.batch.answers_per_prompt < 2 and not callable(s.loss.advantage):
            yield ("batch.answers_per_prompt", f"{s.algorithm} compares the answers to one prompt; set it to 2 or more")
    if s.lora.rank is None:
        for field in changed("lora"):
            yield field, "all weights are trained; give lora.rank or remove this"


class PickledFunction:
    """A user's function that stays pickled until it is first called, in whichever process that happens."""

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled

    @cached_property
    def function(self) -> Callable[..., Any]:
        function: Callable[..., Any] = pickle.loads(self._pickled)
        return function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return PickledFunction, (self._pickled,)
