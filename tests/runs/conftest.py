import uuid

import psutil
import pytest


@pytest.fixture
def arguments(tiny, tmp_path):
    """A complete call to `nibble.train`."""
    return {
        "model": tiny,
        "reward": lambda answer: sum(map(str.isdigit, answer)) / 8,
        "dataset": [f"{n}+{n}?" for n in range(20)],
        "gpus": 0,
        "out": tmp_path / "run",
        "sampling": {"max_new_tokens": 8},
        "batch": {"prompts": 4, "answers_per_prompt": 4},
        "schedule": {"updates": 4},
        "optimizer": {"lr": 5e-3},
    }


@pytest.fixture
def family(monkeypatch):
    """Finds the live processes that this test started, at any depth, by a mark in their environment."""
    mark = uuid.uuid4().hex
    monkeypatch.setenv("TEST_FAMILY", mark)

    def members(role=""):
        found = psutil.process_iter(["environ", "name"])
        marked = [p for p in found if (p.info["environ"] or {}).get("TEST_FAMILY") == mark]
        return [process for process in marked if role in process.info["name"]]

    yield members
    for process in members():
        process.kill()
