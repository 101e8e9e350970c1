"""The Merkle tree of RFC 6962, section 2.1. Proofs are checked as in RFC 9162, 2.1.3 and 2.1.4."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from hashlib import sha256

HASH_BYTES = 32


def leaf_hash(data: bytes) -> bytes:
    return sha256(b"\x00" + data).digest()


def _node(left: bytes, right: bytes) -> bytes:
    return sha256(b"\x01" + left + right).digest()


@dataclass(frozen=True)
class Tree:
    """A Merkle tree that keeps only the roots of its full subtrees, so that adding a leaf costs O(log size)."""

    size: int = 0
    peaks: tuple[bytes, ...] = ()  # one for each set bit of `size`, the largest subtree first

    def extended(self, leaves: Iterable[bytes]) -> "Tree":
        size, peaks = self.size, list(self.peaks)
        for node in leaves:
            carry = size
            while carry & 1:
                node = _node(peaks.pop(), node)
                carry >>= 1
            peaks.append(node)
            size += 1
        return Tree(size, tuple(peaks))

    @property
    def root(self) -> bytes:
        if not self.peaks:
            return sha256().digest()
        root = self.peaks[-1]
        for peak in reversed(self.peaks[:-1]):
            root = _node(peak, root)
        return root

    @property
    def path_of_next_leaf(self) -> list[bytes]:
        """The inclusion proof that the next leaf will have once it is added."""
        return list(reversed(self.peaks))


def proves_inclusion(index: int, size: int, leaf: bytes, proof: Sequence[bytes], root: bytes) -> bool:
    if index >= size or len(leaf) != HASH_BYTES:
        return False
    roots = _climb(index, size - 1, leaf, proof)
    return roots is not None and roots[1] == root


def consistency_proof(leaves: Sequence[bytes], old_size: int) -> list[bytes]:
    """Returns the hashes which prove that the tree of `leaves` extends the tree of the first `old_size` leaves."""
    proof: list[bytes] = []
    whole = True  # whether the subtree in hand starts at the first leaf
    while old_size < len(leaves):
        split = 1 << (len(leaves) - 1).bit_length() - 1
        if old_size <= split:
            sibling, leaves = leaves[split:], leaves[:split]
        else:
            sibling, leaves, old_size, whole = leaves[:split], leaves[split:], old_size - split, False
        proof.append(Tree().extended(sibling).root)
    if not whole:
        proof.append(Tree().extended(leaves).root)
    return proof[::-1]


def proves_consistency(old_size: int, size: int, proof: Sequence[bytes], old_root: bytes, root: bytes) -> bool:
    if not 0 < old_size <= size:
        return False
    if old_size == size:
        return not proof and old_root == root
    if not proof:
        return False
    if old_size & (old_size - 1) == 0:
        proof = [old_root, *proof]
    index, last = old_size - 1, size - 1
    while index & 1:
        index, last = index >> 1, last >> 1
    return _climb(index, last, proof[0], proof[1:]) == (old_root, root)


def _climb(index: int, last: int, start: bytes, proof: Sequence[bytes]) -> tuple[bytes, bytes] | None:
    """Hashes a proof upward from the node at `index`, whose hash is `start`.

    Returns the roots of the two trees that end at the nodes `index` and `last`, or None if the proof's length is wrong.
    """
    old = new = start
    for sibling in proof:
        if last == 0:
            return None
        if index & 1 or index == last:
            old, new = _node(sibling, old), _node(sibling, new)
            while index and not index & 1:
                index, last = index >> 1, last >> 1
        else:
            new = _node(new, sibling)
        index, last = index >> 1, last >> 1
    return (old, new) if last == 0 else None
