import json

import pytest

from nibble.env import math_reward

DIFFERENT = [
    (r"\frac{1}{2^{99}}", r"\frac{1}{2^{98}}"),
    ("n=2, 3, 4", "n=1, 2, 3"),
    (r"\pm 2021", "2021"),
    ("12:00", "1:00"),
]
WORKED = "Check: 10 + 2*120 = 250.\nFinal Answer: **58**"


@pytest.mark.parametrize(("reference", "other"), DIFFERENT)
def test_near_misses_are_wrong_and_a_reference_equals_itself(reference, other):
    for form in ("{}", r"\boxed{{{}}}"):
        assert (math_reward(form.format(other), reference), math_reward(form.format(reference), reference)) == (0, 1)


@pytest.mark.parametrize(
    ("reference", "answer", "reward"),
    [
        ("58", WORKED, 1.0),
        ("120", WORKED, 0.0),
        (r"\sqrt{17}", r"\boxed{\sqrt{17}}", 1.0),
        ("025", r"\boxed{25}", 1.0),
        (r"\frac12", r"First \boxed{3}, no: \boxed{0.5}", 1.0),
        (72, "48 + 24 = 72 clips.", 1.0),
        ("48/2 = 24\n#### 1,072", "She sold 1072.", 1.0),
        ("7", r"<think>\boxed{7}</think>It is 8.", 0.0),
        ("7", r"<think>maybe \boxed{7}", 0.0),
        ("7", "", 0.0),
    ],
)
def test_the_final_result_counts(reference, answer, reward):
    assert math_reward(answer, reference) == reward


@pytest.mark.parametrize("reference", ["", " ", None])
def test_an_empty_reference_never_scores(reference):
    with pytest.raises(ValueError, match="reference is empty"):
        math_reward("", reference)


def test_it_agrees_with_the_published_gsm8k_labels(shared_data):
    lines = (shared_data / "datasets/gsm8k/example_model_solutions.first200.jsonl").read_text().splitlines()
    agreed = [
        math_reward(sample["solution"], row["ground_truth"].rpartition("A:")[2]) == sample["is_correct"]
        for row in map(json.loads, lines)
        for sample in row.values()
        if isinstance(sample, dict)
    ]
    assert len(agreed) == 800
    assert sum(agreed) >= 792
