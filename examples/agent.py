"""Trains a model to use a tool. One this small needs to be shown calls first, so each prompt holds two."""

import json
import random
from typing import Any

import nibble


def multiply(a: int, b: int) -> int:
    """Multiplies two numbers."""
    return a * b


def reward(answer: str, reference: str, messages: list[dict[str, Any]]) -> dict[str, float]:
    called = any(message["role"] == "tool" and message["content"] == reference for message in messages)
    return {"reward": (called + (reference in answer)) / 2, "called": called}


def ask(a: int, b: int) -> dict[str, str]:
    return {"role": "user", "content": f"What is {a} times {b}?"}


def worked(a: int, b: int) -> list[dict[str, str]]:
    call = json.dumps({"name": "multiply", "arguments": {"a": a, "b": b}})
    return [
        ask(a, b),
        {"role": "assistant", "content": f"<tool_call>{call}</tool_call>"},
        {"role": "user", "content": f"<tool_response>{a * b}</tool_response>"},
        {"role": "assistant", "content": str(a * b)},
    ]


SHOWN = worked(12, 34) + worked(56, 7)
pairs = [random.Random(n).sample(range(11, 99), 2) for n in range(50)]

run = nibble.train(
    model="smollm2-135m",
    reward=reward,
    dataset=[{"prompt": [*SHOWN, ask(a, b)], "reference": str(a * b)} for a, b in pairs],
    tools=[multiply],
    turns={"limit": 2},
    sampling={"max_new_tokens": 48},
    batch={"prompts": 2, "answers_per_prompt": 4},
    schedule={"updates": 2},
)
run.watch()
print(run.wait().report())
print(run.sql("select reward, turns, tool_calls, bad_tool_calls, completion from rollouts limit 4").to_string())
