"""Writes an exported model's card: where its weights came from, how they did, and how to check that."""

import json
import re
import shlex
from collections.abc import Mapping
from typing import Any

from nibble.api.export.files import SavedModel
from nibble.audit.account import counted
from nibble.audit.evaluation.answers import rows
from nibble.audit.logged_values import number, setting
from nibble.audit.report.summary import Evaluation
from nibble.audit.verify.fingerprints import read_config
from nibble.audit.verify.lineage import declared_parent
from nibble.core.ledger.reader import Reader
from nibble.core.terminal import one_line

_EVALUATIONS = 10  # the first, and the latest of the others


def model_card(reader: Reader, saved: SavedModel, polluted: int, digests: Mapping[str, str]) -> str:
    """Returns the README.md for the model in `saved`, of whose updates `polluted` were made during an incident.

    `digests` has the SHA-256 of each exported file of weights. The card has no prompt, answer or local path.
    """
    config, step = read_config(reader), saved.checkpoint.step
    base = setting(config, "model", "id")
    base = base if isinstance(base, str) and re.fullmatch(r"[\w.-]+(/[\w.-]+)?", base, re.ASCII) else None
    front = ["library_name: transformers", "pipeline_tag: text-generation", "tags: [reinforcement-learning, nibble]"]
    front += [f"base_model: {json.dumps(base)}"] if base else []
    title = f"# {_code(base) if base else 'A model'} after {counted(step, 'update')} of reinforcement learning"
    parts = [
        "\n".join(["---", *front, "---"]),
        title,
        "These weights are from a run that nibble recorded in a signed ledger, with every rollout.",
        _table(("", ""), _facts(reader, config, step)),
        "## Results",
        *_results(reader, step, polluted),
        "## How to verify",
        *_how_to_verify(reader, saved),
        _table(("file", "SHA-256"), [(_code(name), _code(digest)) for name, digest in sorted(digests.items())]),
    ]
    return "\n\n".join(parts) + "\n"


def _facts(reader: Reader, config: Mapping[str, Any], step: int) -> list[tuple[str, str]]:
    history = reader.history
    status = "not sealed when it was exported" if history.status == "open" else history.status
    facts = [
        ("run", _code(history.start.run)),
        ("step", str(step)),
        ("status", status + ", imported from another tool's log" * history.start.imported),
        ("root", f"{_code(history.tree.root.hex())}, of {history.tree.size:,} entries"),
        ("signer", _code(history.start.key)),
    ]
    if parent := declared_parent(reader):
        facts.append(("started from", f"step {parent.step} of the run {_code(parent.run)}"))
    shown = {
        "base revision": ("model", "revision"),
        "algorithm": ("algorithm",),
        "LoRA rank": ("lora", "rank"),
        "temperature": ("sampling", "temperature"),
        "most new tokens": ("sampling", "max_new_tokens"),
    }
    return facts + [(name, _code(value)) for name, path in shown.items() if (value := setting(config, *path))]


def _results(reader: Reader, step: int, polluted: int) -> list[str]:
    evals = list(map(Evaluation.from_row, rows(reader, f"from evals where step <= {step:d} order by step")))
    evals = evals[:1] + evals[1:][1 - _EVALUATIONS :]
    lines = [f"- Accuracy on the run's evaluation prompts: {evaluation}." for evaluation in evals]
    if not evals or evals[-1].step != step:
        lines.append(f"- The run did not evaluate the weights of step {step}.")
    ends = rows(reader, f"from steps where step <= {step:d} order by step")
    if rewards := [(row["step"], reward) for row in ends if (reward := number(row.get("reward"))) is not None]:
        means = (f"{reward:.3f} at step {at}" for at, reward in dict([rewards[0], rewards[-1]]).items())
        lines.append(f"- Mean reward in training: {', and '.join(means)}.")
    if polluted:
        lines.append(f"- **{counted(polluted, 'update')} in these weights came during an alarm's incident.**")
    else:
        lines.append("- No alarm names an update of this run up to this step. `nibble monitor` lists what was watched.")
    return ["\n".join(lines)]


def _how_to_verify(reader: Reader, saved: SavedModel) -> list[str]:
    step, key = saved.checkpoint.step, shlex.quote(one_line(reader.history.start.key))
    commands = [
        f"nibble verify RUN --key {key}",
        f'nibble sql RUN "select path, sha256 from checkpoints where step = {step}"',
        "sha256sum *.safetensors",
    ]
    link = "The second lists the digests that were signed for this step, and the third must print some of those."
    if saved.is_adapter:
        link = (
            "The ledger has the digests of a LoRA adapter, which was merged into its base model for this export. So "
            "the digests below are not signed: to check them, run `nibble export` on the run's folder, and compare."
        )
    return [
        "This card is not signed. Ask its author for the run, which `nibble publish` copies, and get their public key "
        "from a source that you trust. With that copy as RUN:",
        "\n".join(f"    {command}" for command in commands),
        f"The first must print the run's id, and the root above unless the run went on afterwards. {link}",
    ]


def _table(headings: tuple[str, str], cells: list[tuple[str, str]]) -> str:
    return "\n".join(f"| {left} | {right} |" for left, right in [headings, ("---", "---"), *cells])


def _code(value: object) -> str:
    """Returns a value from a run as a Markdown code span, which no text can break out of."""
    return f"`{re.sub('[`|<>]', ' ', one_line(str(value)))[:200]}`"
