"""The Merkle tree and signed notes, against vectors from other implementations."""

import base64
import json

import pytest

from nibble.core.ledger import merkle
from nibble.core.ledger.notes import Checkpoint, Note, PublicKey, SigningKey


def vectors(shared_data, name):
    lines = (shared_data / "vectors" / "rfc6962" / f"{name}.jsonl").read_text().splitlines()
    assert len(lines) == 98
    return [json.loads(line) for line in lines]


def raw(text):
    return base64.b64decode(text or "")


def proof_of(vector):
    return [raw(node) for node in vector["proof"] or []]


def test_inclusion_vectors(shared_data):
    for v in vectors(shared_data, "inclusion"):
        held = merkle.proves_inclusion(v["leafIdx"], v["treeSize"], raw(v["leafHash"]), proof_of(v), raw(v["root"]))
        assert held != v["wantErr"], v["name"]


def test_consistency_vectors(shared_data):
    for v in vectors(shared_data, "consistency"):
        held = merkle.proves_consistency(v["size1"], v["size2"], proof_of(v), raw(v["root1"]), raw(v["root2"]))
        assert held != v["wantErr"], v["name"]


def test_signed_checkpoints_and_roots_of_another_log(shared_data):
    folder = shared_data / "vectors" / "signed-note"
    text = (folder / "verifier-key.txt").read_text().strip()
    key, bundle, leaves = PublicKey.parse(text), (folder / "entries.15.bin").read_bytes(), []
    assert str(key) == text
    while bundle:
        end = 2 + int.from_bytes(bundle[:2], "big")
        leaves.append(merkle.leaf_hash(bundle[2:end]))
        bundle = bundle[end:]
    for size in range(16):
        note = Note.parse((folder / f"checkpoint.{size}").read_bytes())
        assert note.signed_by(key)
        assert not note.signed_by(SigningKey.generate(key.name).public)
        root = merkle.Tree().extended(leaves[:size]).root
        assert Checkpoint.parse(note.text) == Checkpoint("example.com/log/testdata", size, root)


@pytest.mark.parametrize("size", [1, 2, 3, 7, 8, 13])
def test_our_proofs_hold_for_every_earlier_size(size):
    leaves = [merkle.leaf_hash(bytes([number])) for number in range(size)]
    root = merkle.Tree().extended(leaves).root
    for old_size in range(1, size + 1):
        old_root, proof = (merkle.Tree().extended(leaves[:old_size]).root, merkle.consistency_proof(leaves, old_size))
        assert merkle.proves_consistency(old_size, size, proof, old_root, root)
        assert not merkle.proves_consistency(old_size, size, proof, merkle.leaf_hash(b"other"), root)
    path = merkle.Tree().extended(leaves[:-1]).path_of_next_leaf
    assert merkle.proves_inclusion(size - 1, size, leaves[-1], path, root)
