"""What the driver, the engines and the learner say to each other. No torch here."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nibble.backends.models import Model
from nibble.backends.settings import Settings

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]

NOT_SAMPLED = -1


@dataclass(frozen=True)
class Setup:
    """The first message to an engine or the learner."""

    settings: Settings
    model: Model
    role: str
    out: Path
    checkpoint: Path | None  # to go on from
    device: str
    shares_device: bool
    stop_tokens: frozenset[int]
    probe: Ints  # a fixed sequence that both sides score after each weight update
    longest_prompt: int
    weights_fd: int
    cores_fd: int | None
    cores: int
    seat: int  # this process's place among those that share the cores


@dataclass(frozen=True)
class Request:
    group: int
    prompt: Ints
    seeds: tuple[tuple[int, ...], ...]  # one for each answer
    limit: int | None = None  # of new tokens, where it is lower than the run's


@dataclass(frozen=True)
class Answer:
    """Tokens as they were sampled, the end token included. The arrays are [tokens].

    In a conversation, what tools and users said lies between the model's turns, with the version `NOT_SAMPLED`.
    """

    group: int
    index: int
    tokens: Ints
    logprobs: Floats
    versions: Ints
    complete: bool  # it ended with a stop token
    kept: tuple[Ints, ...] | None = None  # with top_p below 1, the ids that each own token was drawn from
    error: str | None = None

    @property
    def own(self) -> NDArray[np.bool_]:
        """Which tokens the model sampled. Only those are trained on."""
        return self.versions >= 0

    @property
    def length(self) -> int:
        return int(self.own.sum())


@dataclass(frozen=True)
class Example:
    """The answers to one prompt that have a reward."""

    prompt: Ints
    answers: tuple[Answer, ...]
    advantages: tuple[float, ...]  # under PPO, the rewards
    openings: tuple[Ints, ...] | None = None  # each answer's own prompt, where a game wrote them


@dataclass(frozen=True)
class Generate:
    requests: list[Request]


@dataclass(frozen=True)
class Generated:
    answers: list[Answer]


@dataclass(frozen=True)
class Abort:
    """Asks an engine for its unfinished answers."""


@dataclass(frozen=True)
class Aborted:
    answers: list[Answer]


@dataclass(frozen=True)
class Load:
    """Tells an engine that the shared buffer holds this version."""

    version: int


@dataclass(frozen=True)
class Loaded:
    version: int
    probe: Floats


@dataclass(frozen=True)
class Update:
    examples: list[Example]
    number: int


@dataclass(frozen=True)
class Updated:
    metrics: dict[str, float]
    advantages: list[list[float]] | None  # where a critic decided them


@dataclass(frozen=True)
class Publish:
    """Asks the learner to write its weights to the shared buffer."""


@dataclass(frozen=True)
class Published:
    probe: Floats


@dataclass(frozen=True)
class Save:
    folder: Path
    progress: str  # for a resume
    last: bool


@dataclass(frozen=True)
class Saved:
    folder: Path


@dataclass(frozen=True)
class Notice:
    """Something for the ledger's events."""

    kind: str
    message: str


@dataclass(frozen=True)
class Failed:
    reason: str
