"""Tracks which blocks of a GPU's KV cache each running sequence holds, in numpy alone.

A sequence has a seat, which is its row in the tables. The row lists its prompt's blocks, which its whole group
shares, and then its answer's. A step costs a few array operations, however many sequences run.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from nibble.trainer.inference.cache import BLOCK, blocks_for
from nibble.trainer.models.packing import PromptTree

Longs = NDArray[np.int64]


class BlockTables:
    """Allocates KV cache blocks to sequences. Seat 0 and block 0 are reserved for the rows that pad a batch."""

    def __init__(self, blocks: int, seats: int, longest: int) -> None:
        """Manages `blocks` blocks for at most `seats` sequences, each of at most `longest` tokens."""
        self.tables = np.zeros((seats + 1, min(blocks, blocks_for(longest) + 1)), np.int32)
        self._blocks = blocks
        self.clear()

    def clear(self) -> None:
        self._free_blocks = list(range(self._blocks, 0, -1))
        self._free_seats = list(range(len(self.tables) - 1, 0, -1))
        self._prompts, self._answers = np.zeros((2, len(self.tables)), np.int64)  # their lengths, by seat
        self._sharers: Counter[int] = Counter()  # how many sequences use a prompt, by its first block

    @property
    def spare(self) -> int:
        """The number of blocks that will be free once every running sequence has taken its next token."""
        return len(self._free_blocks) - int(np.count_nonzero((self._prompts > 0) & (self._answers % BLOCK == 0)))

    def start(self, trees: Sequence[PromptTree]) -> tuple[list[int], Longs]:
        """Allocates cache blocks to each tree's prompt, and blocks and a seat (a row of `tables`) to each branch.

        Returns the seats, and the cache slot of every token: each prompt's first, and then those of its branches.
        """
        seats, slots = [], []
        for tree in trees:
            shared = self._take(blocks_for(len(tree.prompt)))
            self._sharers[shared[0]] = len(tree.branches)
            slots.append(_slots(shared, len(tree.prompt)))
            for branch in tree.branches:
                seat, own = self._free_seats.pop(), self._take(blocks_for(len(branch)))
                self.tables[seat, : len(shared) + len(own)] = shared + own
                self._prompts[seat], self._answers[seat] = len(tree.prompt), len(branch)
                seats.append(seat)
                slots.append(_slots(own, len(branch)))
        return seats, np.concatenate(slots)

    def extend(self, seats: Longs) -> tuple[Longs, Longs]:
        """Allocates a cache slot for one more token of each sequence in `seats`.

        Returns the new tokens' positions, their prompts' lengths and their slots, as [3, seats]. Also returns the
        entries of `tables` that changed, as their flat indices and their values: [2, changes].
        """
        prompts, answers = self._prompts[seats], self._answers[seats]
        entries, flat = seats * self.tables.shape[1] - (-prompts // BLOCK) + answers // BLOCK, self.tables.reshape(-1)
        new = entries[answers % BLOCK == 0]
        flat[new] = self._take(len(new))
        self._answers[seats] += 1
        slots = flat[entries].astype(np.int64) * BLOCK + answers % BLOCK
        return np.stack([prompts + answers, prompts, slots]), np.stack([new, flat[new]])

    def release(self, seat: int) -> None:
        shared, own = blocks_for(self._prompts[seat]), blocks_for(self._answers[seat])
        blocks = self.tables[seat, : shared + own].tolist()
        self._sharers[blocks[0]] -= 1
        self._free_blocks += blocks[shared:] if self._sharers[blocks[0]] else blocks
        self._prompts[seat] = 0
        self._free_seats.append(seat)

    def _take(self, count: int) -> list[int]:
        return [self._free_blocks.pop() for _ in range(count)]


def _slots(blocks: list[int], tokens: int) -> Longs:
    return (np.array(blocks, np.int64)[:, None] * BLOCK + np.arange(BLOCK)).reshape(-1)[:tokens]
