import asyncio
import importlib
import math
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from decimal import Decimal
from fractions import Fraction

import numpy as np
import psutil
import pytest

import nibble
from nibble.env.datasets import load_dataset
from nibble.env.graders import Grader, GraderPool
from nibble.env.rewards import RewardError, load_reward
from nibble.env.shipping import pack

(ROW,) = load_dataset([{"Question": "2+2?", "Answer": "4", "level": 3}]).rows


def grade_all(reward, answers, tmp_path, timeout=30.0, workers=1):
    pool = GraderPool(pack(load_reward(reward)), workers=workers, timeout=timeout, log=tmp_path / "log")
    results = queue.SimpleQueue()
    try:
        for number, answer in enumerate(answers):
            pool.submit(answer, ROW, lambda grade, number=number: results.put((number, grade)))
        return [grade for _, grade in sorted((results.get() for _ in answers), key=lambda pair: pair[0])]
    finally:
        pool.close()


def endings(grades):
    return [(grade.outcome, grade.fault, grade.reward) for grade in grades]


def test_a_reward_that_dies_or_raises_costs_the_others_nothing(tmp_path):
    def reward(answer):
        if answer == "die":
            os.abort()
        if answer == "exit":
            sys.exit(0)
        if answer == "sandbox":
            raise nibble.SandboxError("image not found")
        return {"a": 0.25, "b": 0.75}[answer]

    grades = grade_all(reward, ["a", "die", "b", "raise", "exit", "sandbox", "a"], tmp_path)
    assert endings(grades) == [
        ("completed", "none", 0.25),
        ("crashed", "model", None),
        ("completed", "none", 0.75),
        ("grader_error", "infrastructure", None),
        ("grader_error", "infrastructure", None),
        ("sandbox_error", "infrastructure", None),
        ("completed", "none", 0.25),
    ]
    assert "signal 6" in grades[1].error
    assert grades[3].error.startswith("Traceback")
    assert grades[3].error.endswith("KeyError: 'raise'")
    assert "grader_process" not in grades[3].error


def test_an_answer_that_hangs_a_healthy_grader_is_the_models_fault(tmp_path):
    grades = grade_all(
        lambda answer: time.sleep(600) if answer == "hang" else 1, ["a", "hang"], tmp_path, timeout=1
    )
    assert endings(grades) == [("completed", "none", 1.0), ("timeout", "model", None)]


@pytest.mark.parametrize(
    ("reward", "outcome"),
    [(lambda answer: time.sleep(600), "timeout"), (lambda answer: os._exit(1), "grader_error")],
)
def test_a_grader_that_fails_the_control_too_is_the_infrastructures_fault(reward, outcome, tmp_path):
    assert endings(grade_all(reward, ["a"], tmp_path, timeout=1)) == [(outcome, "infrastructure", None)]


def test_one_stall_is_retried_and_never_scored(tmp_path):
    def reward(answer):
        if not (tmp_path / "stalled").exists():
            (tmp_path / "stalled").touch()
            time.sleep(600)
        return 1

    grades = grade_all(reward, ["4"] * 4, tmp_path, timeout=1)
    assert [(grade.reward, grade.incident) for grade in grades] == [(1, "grading ran out of time")] + [
        (1, None)
    ] * 3


def test_only_a_finite_number_is_a_reward(tmp_path):
    good = [True, np.float32(0.5), np.array([2]), np.bool_(False), Fraction(1, 4), Decimal("1.5")]
    bad = [
        None,
        math.nan,
        -math.inf,
        "1.0",
        [0.5, 1.0],
        np.array([1, 2]),
        10**400,
        {"reward": None},
        {"score": 1},
    ]
    returned = [*good, {"reward": 0.0, "length": -2.0}, *bad]
    grades = grade_all(lambda answer: returned[int(answer)], [str(n) for n in range(len(returned))], tmp_path)
    assert [grade.reward for grade in grades] == [1.0, 0.5, 2.0, 0.0, 0.25, 1.5, 0.0] + [None] * len(bad)
    assert {grade.outcome for grade in grades[-len(bad) :]} == {"grader_error"}
    assert grades[len(good)].parts == {"length": -2.0}
    assert "keys found: 'score'" in grades[-1].error


def test_an_async_reward_gets_its_parameters_by_name_on_the_main_thread_of_another_process(tmp_path):
    async def reward(text, level, row, messages, reference, prompt, scale=2):
        signal.signal(signal.SIGALRM, lambda *_: None)
        await asyncio.sleep(0)
        return {"reward": level * scale, "pid": os.getpid(), "got": [text, row, messages, reference, prompt]}

    (grade,) = grade_all(reward, ["four"], tmp_path)
    conversation = [{"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "four"}]
    assert (grade.reward, grade.parts["got"]) == (6.0, ["four", ROW.columns, conversation, "4", "2+2?"])
    assert grade.parts["pid"] != os.getpid()


def test_closing_the_pool_ends_what_a_reward_started(tmp_path):
    (grade,) = grade_all(lambda answer: subprocess.Popen(["sleep", "600"]).pid, ["a"], tmp_path)
    deadline = time.monotonic() + 30
    while any(
        p.pid == grade.reward and p.info["status"] != "zombie" for p in psutil.process_iter(["status"])
    ):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def imported_then_edited(tmp_path, monkeypatch, name, source):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / f"{name}.py").write_text(source)
    module = importlib.import_module(name)
    (tmp_path / f"{name}.py").write_text(source.replace("0.25", "0.755"))
    return module.reward


def test_graders_run_the_code_that_was_imported_not_a_later_edit(tmp_path, monkeypatch):
    reward = imported_then_edited(tmp_path, monkeypatch, "edited", "def reward(answer):\n    return 0.25\n")
    assert grade_all(reward, ["a"], tmp_path)[0].reward == 0.25


LOCKED = (
    "import threading\nLOCK = threading.Lock()\ndef reward(answer):\n    with LOCK:\n        return 0.25\n"
)


def test_a_module_that_cannot_be_pickled_is_imported_by_the_grader(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "locked.py").write_text(LOCKED)
    assert grade_all(importlib.import_module("locked").reward, ["a"], tmp_path)[0].reward == 0.25


def test_such_a_module_is_refused_once_its_file_has_changed(tmp_path, monkeypatch):
    reward = imported_then_edited(tmp_path, monkeypatch, "locked_and_edited", LOCKED)
    with pytest.raises(RewardError, match="gives other code"):
        Grader(pack(load_reward(reward)), tmp_path / "log").start()


def test_a_closure_that_cannot_be_pickled_is_refused_with_the_fix():
    lock = threading.Lock()
    with pytest.raises(RewardError, match="create locks, files and clients inside the function"):
        pack(load_reward(lambda answer: float(lock.locked())))
