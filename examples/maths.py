"""Trains on sums with the ready-made maths reward. With the hub in reach, try dataset="gsm8k"."""

import nibble

rows = [{"problem": f"What is {a} times {b}?", "answer": a * b} for a in range(2, 10) for b in range(2, 10)]

run = nibble.train(
    model="smollm2-135m",
    reward="math",
    dataset=rows,
    sampling={"max_new_tokens": 16},
    batch={"prompts": 4, "answers_per_prompt": 4},
    schedule={"updates": 3},
)
run.watch()
print(run.wait().report())
