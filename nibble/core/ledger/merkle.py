"""Computes the root of the Merkle tree of RFC 6962, section 2.1. A verifier has every leaf, so it needs no proofs."""

from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import sha256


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
