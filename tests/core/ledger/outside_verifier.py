"""A verifier written from docs/format.md, with nothing from nibble. openssl checks the signatures.

    python outside_verifier.py LEDGER KEY

It prints what it found as JSON, or fails an assertion. It does not guard itself against hostile sizes.
"""

import base64
import json
import math
import struct
import subprocess
import sys
import tempfile
from collections import Counter
from hashlib import sha256
from pathlib import Path

import pyarrow.parquet as pq
import rfc8785

SCORED = {("completed", "none"), ("truncated", "model"), ("timeout", "model"), ("crashed", "model")}
UNSCORED = {("timeout", "unknown"), ("cancelled", "none"), ("ungraded", "none")} | {
    (outcome, "infrastructure") for outcome in ("timeout", "sandbox_error", "grader_error", "engine_error")
}
STRINGS = ["prompt", "reference", "error", "json_columns", "extras"]
LISTS = {"token_ids": "q", "token_logprobs": "d", "token_versions": "q"}
ED25519_IN_DER = bytes.fromhex("302a300506032b6570032100")  # RFC 8410


def open_note(data, key):
    name, key_id, encoded = key.split("+", 2)
    typed_key = base64.b64decode(encoded)
    assert typed_key[0] == 1
    assert sha256(name.encode() + b"\n" + typed_key).hexdigest()[:8] == key_id
    text, line = data.decode().split("\n\n")
    dash, signer, encoded = line.removesuffix("\n").split(" ")
    signature = base64.b64decode(encoded, validate=True)
    assert (dash, signer, signature[:4].hex()) == ("\u2014", name, key_id)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "key").write_bytes(ED25519_IN_DER + typed_key[1:])
        Path(folder, "text").write_bytes(text.encode() + b"\n")
        Path(folder, "signature").write_bytes(signature[4:])
        command = "openssl pkeyutl -verify -pubin -keyform DER -inkey key -rawin -in text -sigfile signature"
        assert subprocess.run(command.split(), cwd=folder, capture_output=True).returncode == 0, "signature"
    return text.split("\n")


def root_of(leaves):
    if len(leaves) == 1:
        return leaves[0]
    k = 2 ** math.ceil(math.log2(len(leaves)) - 1)
    return sha256(b"\x01" + root_of(leaves[:k]) + root_of(leaves[k:])).digest()


def commitment(row):
    data = row["salt"]
    for number, name in enumerate([*STRINGS, *LISTS]):
        if (value := row.get(name)) is not None:
            value = struct.pack(f"<{len(value)}{LISTS[name]}", *value) if name in LISTS else value.encode()
            data += bytes([number]) + sha256(value).digest()
    if row.get("completion") is not None:
        data += b"\xff" + row["completion"].encode()
    return sha256(data).digest()


def files_of(entry):
    if "batch" in entry:
        return [f"{part}/{entry['batch'][part]}.parquet" for part in ("facts", "text") if entry["batch"][part]]
    return list(dict.fromkeys(f"fingerprints/{entry[name]['digest']}.json" for name in ("config", "env")))


def read_entries(ledger, key):
    start = json.loads((ledger / "entries/000000000.json").read_bytes())["predicate"]
    assert (start["format"], start["key"]) == (1, key)
    origin, size, root = open_note((ledger / "checkpoint").read_bytes(), key)
    assert origin == f"nibble/{start['run']}"
    manifests = [(ledger / f"entries/{index:09d}.json").read_bytes() for index in range(int(size))]
    leaves = [sha256(b"\x00" + manifest).digest() for manifest in manifests]
    assert root_of(leaves) == base64.b64decode(root), "root"
    entries = []
    for index, manifest in enumerate(manifests):
        entry = json.loads(manifest)["predicate"]
        subject = [{"name": name, "digest": {"sha256": Path(name).stem}} for name in files_of(entry)]
        statement = {"_type": "https://in-toto.io/Statement/v1", "predicateType": "urn:nibble:entry"}
        assert manifest == rfc8785.dumps(statement | {"subject": subject, "predicate": entry})
        assert (entry["run"], entry["index"]) == (start["run"], index)
        assert entry["previous"] == (leaves[index - 1].hex() if index else None)
        assert (entry["type"] == "start") == (index == 0)
        if entries and entries[-1]["type"] == "seal":
            assert entries[-1]["status"] != "finished"
            assert entry["type"] == "resumed"
        entries.append(entry)
    return entries, root_of(leaves)


def read_disclosure(ledger, key, entries, root):
    if not any(ledger.glob("disclosure.*")):
        return {"withheld": [], "excerpts": {}}, []
    data, run = (ledger / "disclosure.json").read_bytes(), entries[0]["run"]
    signed = open_note((ledger / "disclosure.sig").read_bytes(), key)
    assert signed == [f"nibble-disclosure/{run}", sha256(data).hexdigest()]
    disclosure = json.loads(data)
    assert (disclosure["run"], disclosure["size"], disclosure["root"]) == (run, len(entries), root.hex())
    configs = {entry["config"]["digest"] for entry in entries if "config" in entry}
    for name in disclosure["withheld"]:
        assert name.startswith(("text/", "fingerprints/"))
        assert Path(name).stem not in configs
    return disclosure, ["disclosure.json", "disclosure.sig"]


def check_facts(facts, batch, world_size):
    ids = [row["id"] for row in facts]
    assert ids == sorted(set(ids))
    assert (ids[0], ids[-1]) == (batch["first_id"], batch["last_id"])
    for row in facts:
        assert row["rank"] == batch["rank"] == row["id"] % world_size
        ending, reward = (row.get("outcome"), row.get("fault")), row.get("reward")
        if ending in SCORED:
            assert math.isfinite(reward)
            assert row.get("reported_reward") is None
        else:
            assert ending in UNSCORED or (ending == (None, None) and not row["kind"].endswith("rollout"))
            assert reward is None, "outcome rules"
    outcomes = Counter(row["outcome"] for row in facts if row["kind"] == "rollout")
    assert batch["counts"] == {"records": Counter(row["kind"] for row in facts), "outcomes": outcomes}
    steps = [row["step"] for row in facts if row["kind"] in ("rollout", "step")]
    assert batch["first_step"] == min(steps, default=None)
    assert batch["named_groups"] == ("group_name" in facts[0])


def verify(ledger, key):
    entries, root = read_entries(ledger, key)
    disclosure, listed = read_disclosure(ledger, key, entries, root)
    data = {name for entry in entries for name in files_of(entry)} - set(disclosure["withheld"])
    data |= {f"excerpts/{digest}.parquet" for digest in disclosure["excerpts"].values()}
    for name in data:
        assert sha256((ledger / name).read_bytes()).hexdigest() == Path(name).stem, name
    totals, texts, highest = {"records": Counter(), "outcomes": Counter()}, 0, -1
    for entry in entries:
        if "batch" not in entry:
            world_size, floor, last_ids = entry["world_size"], highest, {}
            continue
        batch = entry["batch"]
        facts = pq.read_table(ledger / f"facts/{batch['facts']}.parquet").to_pylist()
        check_facts(facts, batch, world_size)
        assert batch["first_id"] > last_ids.get(batch["rank"], floor)
        last_ids[batch["rank"]], highest = batch["last_id"], max(highest, batch["last_id"])
        for name, counts in batch["counts"].items():
            totals[name].update(counts)
        assert entry.get("totals", totals) == totals
        committed = {row["id"]: row["commitment"] for row in facts if row.get("commitment")}
        for name in {
            f"text/{batch['text']}.parquet",
            f"excerpts/{disclosure['excerpts'].get(batch['text'])}.parquet",
        } & data:
            shown = {row["id"]: commitment(row) for row in pq.read_table(ledger / name).to_pylist()}
            assert shown == committed if name.startswith("text/") else shown.items() <= committed.items()
            texts += len(shown)
    listed += ["checkpoint", *data, *(f"entries/{index:09d}.json" for index in range(len(entries)))]
    sealed = entries[-1]["type"] == "seal"
    present = {path.relative_to(ledger).as_posix() for path in ledger.rglob("*") if not path.is_dir()}
    assert not sealed or present == set(listed), "unlisted"
    return {"sealed": sealed, "outcomes": totals["outcomes"], "texts": texts, "root": root.hex()}


if __name__ == "__main__":
    print(json.dumps(verify(Path(sys.argv[1]), sys.argv[2])))
    assert "nibble" not in sys.modules
