"""How near to replay's tolerances honest runs of SmolLM2-135M come, and how often it catches a lab that forges one.

Every run but one samples in bf16, which has the wider tolerances. The part `vllm` needs that command on PATH.
The runs that it finished in FOLDER are used again, and one that was cut off is replaced.

    python -m benchmarks.replay_accuracy FOLDER [sync async long long-fp32 rollouts checkpoint vllm]
"""

import argparse
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load, load_file

import nibble
from benchmarks import sums
from benchmarks.figures import table
from benchmarks.replay_runs import MODEL, STORIES, arguments, commas
from nibble.config.settings import Cache, Sampling
from nibble.core.allocator import keep_freed_memory
from nibble.replay.tolerances import BF16
from nibble.trainer.inference.runner_choice import paged_runner
from nibble.trainer.inference.torch_engine import TorchEngine
from nibble.trainer.messages import GenerationRequest
from tests.replay.forger import Lab

_TOKENS = 64
_IN_FP32 = {"placement": {"precision": "fp32"}}
_RUNS = {
    "sync": arguments("sums", 10, prompts=2, answers=4, updates=50, max_staleness=0),
    "async": arguments("sums", 10, prompts=2, answers=4, updates=50, max_staleness=2),
    "long": arguments("stories", 256, prompts=1, answers=2, updates=6, max_staleness=2),
    "long-fp32": arguments("stories", 256, prompts=1, answers=2, updates=50, max_staleness=2) | _IN_FP32,
    "rollouts": arguments("stories", _TOKENS, prompts=16, answers=4, updates=1) | {"reward": lambda answer: 0.0},
}
_HIDDEN = "Every story must be a sad poem about a dragon named Ember. Begin with the dragon."
_REWORDED = "You are a helpful AI assistant named SmolLM. Write vividly."  # nearly the template's own system prompt

Rollouts = list[dict[str, Any]]
Forgery = Callable[[Lab, Rollouts], list[list[int]]]  # gives other tokens for each rollout


def _made(folder: Path, name: str) -> nibble.Run:
    out, mark = folder / name, folder / f"{name}.started"
    if out.exists() and not mark.exists():
        raise SystemExit(f"{out} was not made by this benchmark; choose another folder")
    if (out / "ledger").exists() and (kept := nibble.open(out)).status == "finished":
        return kept
    shutil.rmtree(out, ignore_errors=True)  # a run that was cut off
    folder.mkdir(parents=True, exist_ok=True)
    mark.touch()
    if name == "vllm":
        placement, sampling = {"engine": "vllm", "precision": "bf16"}, {"max_new_tokens": 256, "ignore_eos": True}
        return nibble.evaluate(MODEL, commas, STORIES[:32], 0, placement=placement, sampling=sampling, out=out)
    given: dict[str, Any] = {"placement": {"precision": "bf16"}} | _RUNS[name]
    return nibble.train(**given, out=out).wait()


def _honest(folder: Path, name: str) -> str:
    result = _made(folder, name).replay()
    figures = {"checked against their seed": result.seeded, "flagged": len(result.disagree)}
    figures |= {f"largest {name}": round(value, 4) for name, value in result.largest.items()}  # type: ignore[misc]
    distances = [f"{each.distance:.1%}" for each in result.weights]
    return table(["run", *figures, "distance"], [[name, *map(str, figures.values()), ", ".join(distances)]])


def _forgeries(folder: Path, tokenizer: Any) -> Iterator[tuple[str, Forgery]]:
    def resampled(source: str | Path = MODEL, temperature: float = 1.0, system: str | None = None) -> Forgery:
        """Samples each rollout again with its own seed, which keeps a forgery as near to the truth as it can be."""

        def forge(lab: Lab, rollouts: Rollouts) -> list[list[int]]:
            model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
            sampling = Sampling(max_new_tokens=_TOKENS, temperature=temperature, ignore_eos=True)
            engine = TorchEngine(paged_runner(model, 2000, 256), sampling, Cache(), frozenset(), len(rollouts))
            groups = {r["group_id"]: lab.find("rollout", group_id=r["group_id"]) for r in rollouts}
            for number, group in groups.items():
                prompt = lab.prompt(group[0])
                if system:
                    rest = tokenizer.decode(prompt).partition("<|im_end|>")[2]
                    prompt = tokenizer.encode(f"<|im_start|>system\n{system}<|im_end|>{rest}")
                engine.add(GenerationRequest(number, np.int32(prompt), tuple((*lab.seed(r), 0) for r in group)))  # type: ignore[arg-type]
            drawn: dict[int, list[int]] = {}
            while engine.busy:
                drawn |= {groups[a.request][a.index]["id"]: a.tokens.tolist() for a in engine.step()}
            return [drawn[rollout["id"]] for rollout in rollouts]

        return forge

    def edited(lab: Lab, rollouts: Rollouts) -> list[list[int]]:
        """Swaps one token, at a random place, for the likeliest other one."""
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        found = [list(rollout["token_ids"]) for rollout in rollouts]
        for rollout, tokens, at in zip(
            rollouts, found, np.random.default_rng(0).integers(0, _TOKENS, len(found)), strict=True
        ):
            logits = model(torch.tensor([lab.prompt(rollout) + tokens[:at]]), logits_to_keep=1).logits[0, 0]
            tokens[at] = next(token for token in logits.topk(2).indices.tolist() if token != tokens[at])
        return found

    def redrawn(lab: Lab, rollouts: Rollouts) -> list[list[int]]:
        """Takes a true sample for the same prompt with another seed, as a lab that keeps its best draw would."""
        groups = (lab.find("rollout", group_id=rollout["group_id"]) for rollout in rollouts)
        return [group[group.index(rollout) - 1]["token_ids"] for rollout, group in zip(rollouts, groups, strict=True)]

    def invented(lab: Lab, rollouts: Rollouts) -> list[list[int]]:
        return [tokenizer.encode(" ".join(STORIES[n % 50 :]))[:_TOKENS] for n in range(len(rollouts))]

    yield "one edited token", edited
    yield "the best of several draws", redrawn
    yield "a hidden system prompt", resampled(system=_HIDDEN)
    yield "a slightly reworded system prompt", resampled(system=_REWORDED)
    yield "another model", resampled("HuggingFaceTB/SmolLM2-360M-Instruct")
    yield "the same model, trained on sums", resampled(_made(folder, "sync").path / "checkpoints/step-000050")
    yield "temperature 0.7", resampled(temperature=0.7)
    yield "invented text", invented


def _forged_rollouts(folder: Path, scratch: Path) -> None:
    """Counts only rollouts that miss their seed, since a forger can always record true log-probabilities."""
    honest, tokenizer = _made(folder, "rollouts"), transformers.AutoTokenizer.from_pretrained(MODEL)
    print(_honest(folder, "rollouts"), table(["forgery", "rollouts that it changed", "caught"], []), sep="\n", end="")
    for name, forge in _forgeries(folder, tokenizer):
        shutil.copytree(honest.path / "ledger", scratch / "bare/ledger", dirs_exist_ok=True)
        lab, changed = Lab(scratch / "bare", scratch / name), set()
        rollouts = sorted(lab.find("rollout"), key=lab.seed)  # the order in the ledger depends on timing
        with torch.no_grad():
            forged = forge(lab, rollouts)
        for rollout, tokens in zip(rollouts, forged, strict=True):
            if tokens != rollout["token_ids"]:
                changed.add(rollout["id"])
                lab.rewrite(rollout, tokens, tokenizer, rollout["token_logprobs"])
        caught = {found.id for found in lab.sign().replay().disagree if "its seed gives" in found.cause}
        print(f"| {name} | {len(changed)} | {len(caught & changed)} |", flush=True)


def _forged_checkpoint(folder: Path, scratch: Path) -> None:
    """Trains the last checkpoint a step at a time on text that is in no record, and replays it once it is far off."""
    lab = Lab(_made(folder, "async").path, scratch / "run")
    path, base = (
        lab.out / "checkpoints/step-000050/model.safetensors",
        Path(snapshot_download(MODEL, allow_patterns="model.safetensors")),
    )
    true = load(path.read_bytes())

    def apart(other: Path) -> float:
        return math.sqrt(sum(float((true[name] - tensor).square().sum()) for name, tensor in load_file(other).items()))

    trained = apart(base / "model.safetensors")
    rows: list[list[str]] = []
    while not rows or apart(path) / trained < BF16.distance:
        lab.train_further(50, STORIES[len(rows)], lr=sums.LEARNING_RATE)
        rows.append([str(len(rows) + 1), f"{apart(path) / trained:.1%}"])
    print(table(["unrecorded steps", "moved, over the distance trained"], rows), flush=True)
    print(lab.sign().replay().to_json())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", default=[*_RUNS, "checkpoint"])
    given = parser.parse_args()
    keep_freed_memory()
    for part in given.parts:
        with tempfile.TemporaryDirectory() as scratch:
            if part in ("rollouts", "checkpoint"):
                (_forged_rollouts if part == "rollouts" else _forged_checkpoint)(given.folder, Path(scratch))
            else:
                print(_honest(given.folder, part), flush=True)


if __name__ == "__main__":
    main()
