"""What overlap gains over nibble's own synchronous mode, and what keeping the KV cache gains over recomputing it.

The model is a small random Llama. It ends an answer at each token with about the same chance, so lengths are
geometric: most are short, and the longest of an update is about five times the mean.

    python -m benchmarks.overlap [--repeats 3] [--only waits]
"""

import argparse
import asyncio
import math
import random
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models

import nibble
from benchmarks import workload as w
from benchmarks.figures import ratio, spread, table

_UPDATES = 15
_SIGMA = 1.0  # of the logarithm of a wait
_LONGEST_OF_64 = math.exp(2.34 * _SIGMA + 0.1)  # times the median wait, on average
_SHORT, _LONG = 32, 256  # the size of the vocabulary, which is roughly the mean answer


def _save_model(folder: Path, vocabulary: int) -> Path:
    letters = {chr(ord("a") + number): number for number in range(vocabulary)}
    core = Tokenizer(models.BPE(letters, []))
    core.decoder = decoders.Fuse()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="a").save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=vocabulary,
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        bos_token_id=None,
        eos_token_id=0,
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def _waiting(median: float) -> Callable[[str], Any]:
    async def reward(answer: str) -> float:
        await asyncio.sleep(median * random.Random(answer).lognormvariate(0, _SIGMA))
        return w.reward(answer)

    return reward


def _train(model: Path, seed: int, staleness: int, reward: Any = w.reward, **changes: Any) -> tuple[float, float]:
    """The run's seconds, and its trained tokens a second. The learning rate is too low to change the lengths."""
    prompts = ["".join(random.Random(n).choices("bcdefgh", k=32)) for n in range(200)]
    settings: dict[str, Any] = {
        "sampling": {"max_new_tokens": 512},
        "schedule": {"updates": _UPDATES, "max_staleness": staleness},
        "optimizer": {"lr": 1e-6},
    }
    with tempfile.TemporaryDirectory() as out:
        run = nibble.train(model, reward, prompts, gpus=0, seed=seed, out=out, **settings | changes).wait()
        query = "select sum(seconds), sum(trained_tokens), sum(wait_seconds), avg(answer_tokens) from steps"
        [[seconds, tokens, idle, length]] = run.sql(query).to_numpy().tolist()
    print(f"{staleness} {changes}: {seconds:.1f} s, {idle:.1f} idle, {length:.0f} an answer", file=sys.stderr)
    return seconds, tokens / seconds


def against_synchronous(model: Path, repeats: int) -> None:
    rows = []
    for algorithm in ("grpo", "ppo"):
        instant = [[_train(model, n, most, algorithm=algorithm) for most in (0, 2)] for n in range(repeats)]
        plain = statistics.median(synchronous[0] for synchronous, _ in instant)
        # So that the waits double the synchronous run. Short answers wait while long ones are written.
        median = 1.3 * plain / _UPDATES / _LONGEST_OF_64
        waits = [
            [_train(model, n, most, _waiting(median), algorithm=algorithm) for most in (0, 2)] for n in range(repeats)
        ]
        share = 1 - plain / statistics.median(synchronous[0] for synchronous, _ in waits)
        for name, pairs in (("instant", instant), (f"median {median:.2f} s, {share:.0%} of the run", waits)):
            slow, fast = zip(*pairs, strict=True)
            seconds = [spread([run[0] for run in runs], "{:.1f}") for runs in (slow, fast)]
            rows.append([algorithm, name, *seconds, ratio([run[1] for run in fast], [run[1] for run in slow])])
    print(table(["algorithm", "grading", "synchronous, s", "staleness 2, s", "trained tokens a second"], rows))


def against_recomputing(model: Path, repeats: int) -> None:
    long: dict[str, Any] = {"sampling": {"max_new_tokens": 1536}, "batch": {"prompts": 2}}
    pairs = [
        [_train(model, n, 2, cache={"keep_on_update": keep}, **long)[1] for keep in (True, False)]
        for n in range(repeats)
    ]
    kept, recomputed = zip(*pairs, strict=True)
    row = [spread(recomputed, "{:.0f}"), spread(kept, "{:.0f}"), ratio(kept, recomputed)]
    print(table(["trained tokens a second, recomputed", "kept", "ratio"], [row]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=["waits", "cache"])
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.only != "cache":
            against_synchronous(_save_model(Path(folder, "short"), _SHORT), arguments.repeats)
        if arguments.only != "waits":
            against_recomputing(_save_model(Path(folder, "long"), _LONG), arguments.repeats)


if __name__ == "__main__":
    main()
