"""Sums up one evaluation, as `nibble eval` prints it."""

import dataclasses
import json
import math
import re
import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from nibble.audit.account import counted
from nibble.audit.evaluation.answers import Answers, Row, rows, text_of
from nibble.audit.evaluation.pairs import Comparison, compare
from nibble.audit.logged_values import count, number
from nibble.core.endings import last_line
from nibble.core.ledger.reader import Reader
from nibble.core.terminal import one_line

_EXAMPLES = 2  # of the best answers, and of the worst
_SHOWN = 200  # characters of a prompt or an answer: half from its start, and half from its end
_SAME_REWARD = 1e-12  # relative; rewards that differ by less are a tie in training


@dataclass(frozen=True)
class Share:
    """A proportion, with its 95% interval."""

    value: float
    low: float | None
    high: float | None

    def __str__(self) -> str:
        known = self.low is not None and self.high is not None
        return f"{self.value:.1%}" + (f" (95% interval {self.low:.1%} to {self.high:.1%})" if known else "")


@dataclass(frozen=True)
class Example:
    id: int  # in the table `eval_rollouts`
    reward: float
    outcome: str
    prompt: str | None  # this and the other texts are None in a copy that withholds them
    answer: str | None
    reference: str | None


@dataclass(frozen=True, repr=False)
class Results:
    """The results of one evaluation. Print it, read its fields, or call `to_dict()` or `to_json()`."""

    path: str
    step: int
    prompts: int
    samples: int  # answers that have a reward
    failed: int  # rollouts that have none, and are left out of every figure
    threshold: float
    accuracy: float | None  # None when every rollout failed
    accuracy_low: float | None
    accuracy_high: float | None
    reward: float | None
    pass_at: dict[int, Share]  # by k
    by_env: dict[str, Share]  # the accuracy of each named environment
    tied: float | None  # the share of groups whose rewards are all equal; None with one answer to each prompt
    truncated: float | None  # the share of graded answers that were cut off
    answer_tokens: float | None
    outcomes: dict[str, int]
    best: list[Example]
    worst: list[Example]
    against: Comparison | None
    in_training: int | None  # prompts that the run trains or trained on too; None if the run does not say
    first_error: str | None

    def to_dict(self) -> dict[str, object]:
        return dataclasses.asdict(self)

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def __repr__(self) -> str:
        return "\n".join(f"{name:<9} {one_line(text)}" for name, text in self._lines())

    def _lines(self) -> Iterator[tuple[str, str]]:
        yield "run", self.path + (f", after update {self.step}" if self.step else "")
        yield from self._figures()
        if self.first_error:
            yield "error", f"the first was: {_shortened(last_line(self.first_error))}"
        for name, examples in (("best", self.best), ("worst", self.worst)):
            for place, example in enumerate(examples):
                yield from _describe_example("" if place else name, example)
        if self.against:
            yield from _describe_comparison(self.against, self.path)

    def _figures(self) -> Iterator[tuple[str, str]]:
        """Yields the labelled lines that hold no path and none of the run's answers. The report's page has them too."""
        yield (
            "answers",
            f"{self.samples:,} graded" + (f", to {counted(self.prompts, 'prompt')}" if self.prompts else ""),
        )
        if self.failed:
            yield "failed", f"{self.failed:,} more, which count in no figure"
        if self.failed and self.outcomes:
            yield "outcomes", ", ".join(f"{many:,} {name}" for name, many in self.outcomes.items())
        if self.accuracy is not None:
            accuracy = Share(self.accuracy, self.accuracy_low, self.accuracy_high)
            rule = f", where a reward of {self.threshold:g} or more is right" if self.prompts else ""
            yield "accuracy", f"{accuracy}{rule}"
        if self.in_training:
            yield "", f"not held out: the training set had {self.in_training:,} of these prompts"
        yield from (("", f"{share} in {env}") for env, share in self.by_env.items())
        yield from ((f"pass@{k}", str(share)) for k, share in self.pass_at.items())
        if self.reward is not None:
            yield "reward", f"{self.reward:.3f} on average"
        if self.tied is not None:
            yield "ties", f"{self.tied:.1%} of groups have one reward throughout, and would teach nothing"
        elif self.best:
            yield "ties", "unknown with one answer to each prompt; eval.samples=8 shows them, and pass@k"
        if self.truncated is not None:
            length = "" if self.answer_tokens is None else f"; the mean length is {self.answer_tokens:,.0f} tokens"
            yield "cut off", f"{self.truncated:.1%} of answers{length}"


def summarize(answers: Answers, other: Answers | None) -> Results:
    """Returns an evaluation's results, and how they compare with the `other`, if one is given."""
    figures, graded = answers.figures, [each for each in answers.rollouts if each["reward"] is not None]
    groups = [[each for each in group if each["reward"] is not None] for group in answers.groups]
    rewards = [[each["reward"] for each in group] for group in groups if len(group) > 1]
    ties = [math.isclose(min(group), max(group), rel_tol=_SAME_REWARD) for group in rewards]
    lengths = [each["completion_tokens"] for each in graded if each["completion_tokens"] is not None]
    best, worst = _extremes(answers.reader, [group for group in groups if group])
    numbers = {name: value for name in figures if (value := number(figures[name])) is not None}
    return Results(
        path=answers.place,
        step=figures["step"],
        prompts=len(groups),
        samples=int(numbers.get("samples", 0)),
        failed=int(numbers.get("failed", len(answers.rollouts) - len(graded))),
        threshold=answers.threshold,
        accuracy=numbers.get("accuracy"),
        accuracy_low=numbers.get("accuracy_low"),
        accuracy_high=numbers.get("accuracy_high"),
        reward=numbers.get("reward"),
        pass_at=dict(sorted((int(k[1:]), share) for k, share in _shares(numbers, "pass_at", r"_\d{1,9}").items())),
        by_env={env[1:]: share for env, share in _shares(numbers, "accuracy", "/.+").items()},
        tied=statistics.fmean(ties) if ties else None,
        truncated=statistics.fmean(each["outcome"] == "truncated" for each in graded) if graded else None,
        answer_tokens=statistics.fmean(lengths) if lengths else None,
        outcomes=dict(Counter(each["outcome"] for each in answers.rollouts).most_common()),
        best=best,
        worst=worst,
        against=compare(answers, other) if other else None,
        in_training=count(figures.get("in_training")),
        first_error=next(
            (each["error"] for each in answers.rollouts if each["reward"] is None and each["error"]), None
        ),
    )


def _shares(numbers: dict[str, float], stem: str, pattern: str) -> dict[str, Share]:
    """Returns the figures whose names are `stem` and then a match of `pattern`, by that match."""

    def bound(end: str, side: str) -> float | None:  # as in `pass_at_4_low` and `accuracy_low/maths`
        return numbers.get(f"{stem}{end}_{side}" if end[0] == "_" else f"{stem}_{side}{end}")

    ends = [name.removeprefix(stem) for name in numbers if re.fullmatch(stem + pattern, name)]
    return {end: Share(numbers[stem + end], bound(end, "low"), bound(end, "high")) for end in ends}


def _extremes(reader: Reader, groups: list[list[Row]]) -> tuple[list[Example], list[Example]]:
    """Returns the answers with the highest rewards and those with the lowest, at most one of each for a prompt."""

    def rank(rollout: Row) -> tuple[float, int]:
        return rollout["reward"], -rollout["id"]

    best = sorted((max(group, key=rank) for group in groups), key=rank, reverse=True)[:_EXAMPLES]
    worst = sorted((min(group, key=rank) for group in groups), key=rank)[:_EXAMPLES]
    if not best:
        return [], []
    ids = ", ".join(str(each["id"]) for each in best + worst)
    found = rows(reader, f"select id, completion, json_columns from eval_rollouts where id in ({ids})")
    texts = {each["id"]: text_of(each, "completion") for each in found}

    def example(row: Row) -> Example:
        return Example(
            row["id"], row["reward"], row["outcome"], text_of(row, "prompt"), texts[row["id"]], row["reference"]
        )

    return list(map(example, best)), list(map(example, worst))


def _describe_example(label: str, example: Example) -> Iterator[tuple[str, str]]:
    outcome = "" if example.outcome == "completed" else f", {example.outcome}"
    yield label, f"reward {example.reward:.4g}{outcome} (rollout {example.id})"
    for name in ("prompt", "answer", "reference"):
        if (text := getattr(example, name)) is not None:
            yield "", f"  {name:<9}  {_shortened(text)}"


def _shortened(text: str) -> str:
    return text if len(text) <= _SHOWN else f"{text[: _SHOWN // 2]} [...] {text[-_SHOWN // 2 :]}"


def _describe_comparison(pair: Comparison, own_path: str) -> Iterator[tuple[str, str]]:
    unpaired = f"; {pair.unpaired:,} more are graded in only one" if pair.unpaired else ""
    step = f", after update {pair.step}" if pair.step else ", before training" * (pair.path == own_path)
    yield "against", f"{pair.path}{step}, on the {counted(pair.prompts, 'prompt')} in both{unpaired}"
    low, change, high = (100 * each for each in (pair.difference_low, pair.difference, pair.difference_high))
    reading = "higher" if low > 0 else "lower" if high < 0 else "no clear difference"
    yield "", f"accuracy {pair.accuracy:.1%} here and {pair.other_accuracy:.1%} there"
    yield "", f"{reading}: {change:+.1f} points (95% interval {low:+.1f} to {high:+.1f})"
    yield (
        "",
        f"better on {pair.better:,}, worse on {pair.worse:,}, level on {pair.prompts - pair.better - pair.worse:,}",
    )
    interval = ""
    if pair.reward_difference_low is not None:
        interval = f" (95% interval {pair.reward_difference_low:+.3f} to {pair.reward_difference_high:+.3f})"
    yield "", f"reward {pair.reward_difference:+.3f}{interval}"
    yield from (("note", note) for note in pair.notes)
