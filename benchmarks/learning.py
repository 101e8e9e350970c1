"""What the real small model learns on the task in benchmarks/sums.py, and how soon.

python -m benchmarks.learning curves     every algorithm, and rank-1 LoRA; writes docs/learning.svg
python -m benchmarks.learning staleness  three seeds at staleness 0 and 2, and TRL's time to the same accuracy
python -m benchmarks.learning ppo        PPO at two learning rates, for long enough to show whether its reward stays up
"""

import argparse
import itertools
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibble
from benchmarks import sums
from benchmarks import workload as w
from benchmarks.figures import ratio, spread, table
from benchmarks.measure import has_bf16, measure
from benchmarks.plots import Panel, write_svg

CASES: dict[str, dict[str, Any]] = {
    **{name: {"algorithm": name} for name in ("grpo", "ppo", "rloo", "dr_grpo", "gspo", "cispo")},
    # A right answer here takes nine or ten of the ten tokens, so a length penalty would cancel its reward.
    "dapo": {"algorithm": "dapo", "loss": {"overlong": 0.0}},
    "grpo, LoRA 1": {"lora": {"rank": 1}, "optimizer": {"lr": 2e-4}},
}
QUICK: dict[str, Any] = {"optimizer": {"lr": 2e-5}}  # twice the default, so that 16 updates show the whole rise

_SEEDS = (1, 2, 3)
_PPO_UPDATES, _PPO_SPAN = 24, 4
_PLOT = Path(__file__).parent.parent / "docs" / "learning.svg"


@dataclass(frozen=True)
class Curve:
    rewards: list[float]  # the mean over all answers that were graded for each update, dropped groups too
    seconds: list[float]
    accuracy: float | None  # of the last weights, on the held-out prompts
    warnings: list[str]  # their kinds


def learn(seed: int = 1, *, evaluate: bool = False, **changes: Any) -> Curve:
    training, held_out = sums.rows(seed)
    settings: dict[str, Any] = {
        "sampling": {"max_new_tokens": sums.NEW_TOKENS},
        "batch": {"prompts": sums.PROMPTS, "answers_per_prompt": sums.ANSWERS},
        "schedule": {"updates": sums.UPDATES},
        "eval": {"dataset": held_out if evaluate else None},
    }
    with tempfile.TemporaryDirectory() as folder:
        run = nibble.train(w.MODEL, sums.reward, training, gpus=0, seed=seed, out=folder, **settings | changes)
        run.wait()
        curve = Curve(
            list(run.sql("select avg(reward) as mean from rollouts group by step order by step")["mean"]),
            list(run.sql("select seconds from steps order by step")["seconds"]),
            run.sql("select accuracy from evals order by step")["accuracy"].iloc[-1] if evaluate else None,
            list(run.sql("select kind from warnings order by step")["kind"]),
        )
    print(seed, changes, curve, file=sys.stderr)
    return curve


def curves() -> None:
    learnt = {name: learn(**QUICK | changes) for name, changes in CASES.items()}
    found = {name: curve.rewards for name, curve in learnt.items()}
    smooth = {
        name: [statistics.fmean(rewards[max(0, end - 2) : end + 1]) for end in range(len(rewards))]
        for name, rewards in found.items()
    }
    write_svg(_PLOT, "updates made", [Panel("Mean reward over the last three updates", smooth)], height=300)
    rows = []
    for name, curve in learnt.items():
        means = (f"{statistics.fmean(rewards):.2f}" for rewards in (curve.rewards[:3], curve.rewards[-3:]))
        rows.append([name, *means, ", ".join(curve.warnings) or "none"])
    print(table(["algorithm", "first three updates", "last three", "warnings"], rows))


def ppo() -> None:
    rows = []
    for (rate, changes), seed in itertools.product({"the default": {}, "twice that": QUICK}.items(), _SEEDS):
        curve = learn(seed, algorithm="ppo", schedule={"updates": _PPO_UPDATES}, **changes)
        rewards = curve.rewards
        means = [statistics.fmean(rewards[start : start + _PPO_SPAN]) for start in range(0, _PPO_UPDATES, _PPO_SPAN)]
        rows.append([rate, str(seed), *(f"{mean:.2f}" for mean in means), ", ".join(curve.warnings) or "none"])
    spans = (f"updates {start + 1} to {start + _PPO_SPAN}" for start in range(0, _PPO_UPDATES, _PPO_SPAN))
    print(table(["learning rate", "seed", *spans, "warnings"], rows))


def _time_to_mark(rewards: list[float], seconds: list[float]) -> tuple[float, float]:
    updates = sums.updates_to_mark(rewards)
    if updates is None:
        sys.exit(f"a run never reached an accuracy of {sums.MARK}: {rewards}")
    return updates, sum(seconds[:updates])


def staleness() -> None:
    accuracies: dict[int, list[float]] = {0: [], 2: []}
    marks: dict[str, list[tuple[float, float]]] = {"TRL": [], "nibble, staleness 0": [], "nibble, staleness 2": []}
    for seed in _SEEDS:
        work = measure("trl on sums", seed, "bf16 autocast" if has_bf16() else "fp32", 16).work
        marks["TRL"].append(_time_to_mark(work.rewards, work.seconds))
        for most, found in accuracies.items():
            schedule = {"updates": sums.UPDATES, "max_staleness": most}
            curve = learn(seed, evaluate=True, schedule=schedule)
            found.append(100 * (curve.accuracy or 0.0))
            marks[f"nibble, staleness {most}"].append(_time_to_mark(curve.rewards, curve.seconds))
    rows = []
    for (name, reached), found in zip(marks.items(), [[], *accuracies.values()], strict=True):
        updates, seconds = zip(*reached, strict=True)
        faster = ratio([taken for _, taken in marks["TRL"]], seconds) if found else ""
        held_out = ", ".join(f"{accuracy:.0f}%" for accuracy in found)
        rows.append([name, held_out, spread(updates, "{:.0f}"), spread(seconds, "{:.0f}"), faster])
    mark = f"{sums.MARK:.0%}"
    print(table(["trainer", "held-out accuracy", f"updates to {mark}", f"seconds to {mark}", "against TRL"], rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["curves", "staleness", "ppo"])
    {"curves": curves, "staleness": staleness, "ppo": ppo}[parser.parse_args().part]()
