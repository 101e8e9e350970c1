"""A group of rollouts for one prompt, and the turns of each, as the driver holds them."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from nibble.env.chat.tokenizer import Prompt
from nibble.env.datasets.rows import Messages, as_messages
from nibble.env.grades import Grade
from nibble.trainer.messages import NOT_SAMPLED, Answer, Ints


@dataclass(eq=False)
class RolloutState:
    group: "Group"
    index: int
    prompt: str | Messages  # the group's, unless a game's `reset` wrote another
    opening: Ints  # its tokens
    pieces: list[Answer] = field(default_factory=list)  # the model's turns, and what it was told between them
    messages: Messages = field(default_factory=list)  # the same, as text
    episode: int | None = None  # while a game's instance lives
    earned: float = 0.0  # from a game's steps
    parts: dict[str, Any] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)  # of tool calls
    incidents: list[str] = field(default_factory=list)
    engine: int = -1  # that wrote its last turn
    generating: bool = False
    truncated: bool = False
    spoken: bool = False  # the model has had its last turn
    grade: Grade | None = None
    ledger_id: int = -1  # until it is recorded

    @property
    def reward(self) -> float | None:
        return self.grade.reward if self.grade else None

    @property
    def turns(self) -> int:
        return sum(message["role"] == "assistant" for message in self.messages)

    @property
    def text(self) -> str | None:
        """The model's last turn."""
        return next((str(m["content"]) for m in reversed(self.messages) if m["role"] == "assistant"), None)

    @property
    def conversation(self) -> Messages:
        return [*as_messages(self.prompt), *self.messages]

    @property
    def context(self) -> Ints:
        return np.concatenate([self.opening, *(piece.tokens for piece in self.pieces)])

    @property
    def answer(self) -> Answer | None:
        """All the pieces as one."""
        if len(self.pieces) < 2:
            return self.pieces[0] if self.pieces else None
        tokens, logprobs, versions = (
            np.concatenate([getattr(piece, name) for piece in self.pieces])
            for name in ("tokens", "logprobs", "versions")
        )
        kept = tuple(chain.from_iterable(piece.kept or () for piece in self.pieces)) or None
        return Answer(self.group.id, self.index, tokens, logprobs, versions, not self.truncated, kept)

    def hear(self, messages: Messages, tokens: Ints) -> None:
        self.messages += messages
        blank = np.zeros(len(tokens), np.float32)
        self.pieces.append(Answer(self.group.id, self.index, tokens, blank, np.full_like(tokens, NOT_SAMPLED), True))

    def staleness(self, update: int) -> int:
        """The learner's version before the update, less the version of the rollout's oldest token."""
        return update - 1 - int(self.pieces[0].versions[0])


@dataclass(eq=False)
class Group:
    id: int  # unique among the run's training groups, or within one evaluation
    prompt: Prompt
    size: int
    eval_step: int | None = None  # None for training
    rollouts: list[RolloutState] = field(init=False)

    def __post_init__(self) -> None:
        self.rollouts = [RolloutState(self, n, self.prompt.row.prompt, self.prompt.tokens) for n in range(self.size)]
