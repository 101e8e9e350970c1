"""What the driver, the engines and the learner say to each other. No torch here."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nibble.config.models import Model
from nibble.config.settings import Settings
from nibble.trainer.placement.plan import Plan

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]

NOT_SAMPLED = -1
UNKNOWN = -1  # in place of a version of the weights


@dataclass(frozen=True)
class WorkerSetup:
    """The first message to an engine or the learner."""

    settings: Settings
    model: Model
    plan: Plan
    role: str
    number: int  # an engine's, or a learner's rank
    out: Path
    transit: Path  # a folder for weights on their way, and for the learner's ranks to meet in
    checkpoint: Path | None  # that the learner starts from
    gpus: tuple[int, ...]  # among those that the process sees
    stop_tokens: frozenset[int]
    probe: Ints  # a fixed sequence that both sides score after each weight update
    longest_prompt: int
    weights_fd: int | None
    cores_fd: int | None
    cores: int
    seat: int  # this process's place among those that share the cores
    largest: tuple[int, int] = (1, 1)  # the tokens of the prompt and of the answer in the longest rollout to train on


@dataclass(frozen=True)
class GenerationRequest:
    group: int
    prompt: Ints
    seeds: tuple[tuple[int, ...], ...]  # one for each answer
    limit: int | None = None  # of new tokens, where it is lower than the run's
    heat: tuple[float, float] | None = None  # a temperature and top_p other than the run's
    urgent: bool = False  # it goes before those that wait already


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
class TrainingGroup:
    """The answers to one prompt that have a reward."""

    prompt: Ints
    answers: tuple[Answer, ...]
    advantages: tuple[float, ...]  # under PPO, the rewards
    openings: tuple[Ints, ...] | None = None  # each answer's own prompt, where a game wrote them


@dataclass(frozen=True)
class Generate:
    requests: list[GenerationRequest]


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
class Layout:
    """Of weights that vLLM is given directly, under the names that it uses."""

    names: list[str]
    dtype_names: list[str]
    shapes: list[list[int]]


@dataclass(frozen=True)
class Handles:
    """Weights on the GPU that the learner shares with its engine."""

    layout: Layout
    pickled: str


@dataclass(frozen=True)
class Rendezvous:
    """Of a new NCCL group, in which the learner is rank 0. The names are vLLM's."""

    master_address: str
    master_port: int
    world_size: int
    rank_offset: int = 1  # of this engine's first GPU


@dataclass(frozen=True)
class Broadcast:
    """The learner offers its weights now, by NCCL or in the shared buffer, and changes none until all have them."""

    layout: Layout
    rendezvous: Rendezvous | None  # None where the last group still holds


Weights = Path | Handles | Broadcast | None  # where a version is; None is the shared buffer


@dataclass(frozen=True)
class LoadWeights:
    version: int
    weights: Weights = None


@dataclass(frozen=True)
class WeightsLoaded:
    """Also an engine's first word, with the version `UNKNOWN`."""

    version: int
    probe: Floats


@dataclass(frozen=True)
class Ready:
    """The learner's first word."""


@dataclass(frozen=True)
class Progress:
    """A worker is getting on with its work."""


@dataclass(frozen=True)
class Update:
    examples: list[TrainingGroup]
    number: int


@dataclass(frozen=True)
class Updated:
    metrics: dict[str, float]
    advantages: list[list[float]] | None  # where a critic decided them
    skipped: frozenset[int] = frozenset()  # examples whose gradient step was not taken


@dataclass(frozen=True)
class PublishWeights:
    """Asks the learner to put its weights where the engines can have them."""

    version: int
    new_group: int = 0  # the engines in a new NCCL group


@dataclass(frozen=True)
class WeightsPublished:
    probe: Floats
    weights: Weights = None


@dataclass(frozen=True)
class Save:
    folder: Path
    position: str  # for a resume
    last: bool


@dataclass(frozen=True)
class Snapshot:
    """Asks the learner to save only what it would need to publish these weights again. It answers `Ready`."""

    folder: Path


@dataclass(frozen=True)
class Restore:
    """Asks the learner to go on from a checkpoint. It answers `Ready`."""

    folder: Path


@dataclass(frozen=True)
class Rehearse:
    """Asks the learner for its largest passes again, once the engine on its GPU has its memory. It answers `Ready`."""


@dataclass(frozen=True)
class Saved:
    folder: Path


Command = Update | PublishWeights | Save | Snapshot | Restore | Rehearse  # to the learner


@dataclass(frozen=True)
class Notice:
    """Something for the ledger's events."""

    kind: str
    message: str


@dataclass(frozen=True)
class Failed:
    reason: str
    again: bool = False  # new processes may do better
    out_of_memory: bool = False
