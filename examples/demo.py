"""Trains a small model on sums for a few minutes, then reports on the run, verifies it and queries it.

The model can mostly add already, but it talks until its 16 tokens are gone. What it learns here is to give
the answer within that limit.
"""

import itertools
import random
import re

import nibble

QUESTION = "Tom has {} apples and buys {} more. How many apples does he have now?"

pairs = list(itertools.product(range(10, 50), repeat=2))
random.Random(0).shuffle(pairs)
rows = [{"prompt": QUESTION.format(a, b), "reference": str(a + b)} for a, b in pairs]


def last_number(answer: str, reference: str) -> float:
    return float(re.findall(r"\d+", answer)[-1:] == re.findall(r"\d+", reference)[-1:])


run = nibble.train(
    model="smollm2-135m",
    reward=last_number,
    dataset=rows[:200],
    algorithm="grpo",
    sampling={"max_new_tokens": 16},
    eval={"dataset": rows[-200:]},
)
run.watch()
run.wait()

print(f"\n{run.report()}\n")
print(f"{run.verify()}\n")

QUERY = """
select step, reference, reward, completion from eval_rollouts
where group_id < 3 order by group_id, step"""
print(f"The same held-out prompts before and after:{QUERY}\n")
print(run.sql(QUERY).to_string(index=False))
