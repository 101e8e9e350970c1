"""Trains on small functions, each tested in a sandbox. Needs bubblewrap."""

import nibble
from nibble.env import CodeReward, Sandbox

TASKS = {
    "add(a, b) that returns the sum of a and b": ["assert add(1, 2) == 3", "assert add(-1, 1) == 0"],
    "square(x) that returns x times x": ["assert square(3) == 9", "assert square(-2) == 4"],
    "is_even(n) that returns whether n is even": ["assert is_even(4)", "assert not is_even(7)"],
    "last(items) that returns the last item of a list": [
        "assert last([1, 2]) == 2",
        "assert last(['a']) == 'a'",
    ],
}

run = nibble.train(
    model="smollm2-135m",
    reward=CodeReward(Sandbox(timeout=3), partial_credit=True),
    dataset=[{"prompt": f"Write a Python function {task}.", "tests": tests} for task, tests in TASKS.items()],
    sampling={"max_new_tokens": 48, "temperature": 0.7},
    batch={"prompts": 2, "answers_per_prompt": 4},
    schedule={"updates": 2},
)
run.watch()
print(run.wait().report())
print(run.sql("select reward, completion from rollouts order by reward desc limit 3").to_string())
