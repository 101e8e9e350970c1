"""The Merkle tree and signed notes, against vectors from other implementations."""

from nibble.core.ledger import merkle
from nibble.core.ledger.notes import Checkpoint, Note, PublicKey, SigningKey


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
