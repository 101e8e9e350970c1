"""A whole run's hours, cost and disk, the check of the disk before launch, and the plan of an evaluation."""

import json
import random
import re
import shutil
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

import nibble
from nibble.api.prepare import prepare
from nibble.config.defaults import with_defaults
from nibble.config.environments import Problems
from nibble.config.machine import GPUS, Machine
from nibble.config.models import Model, StartingAdapter
from nibble.config.settings import Settings
from nibble.config.shape import Shape
from nibble.detect.state_file import MonitorState, StateFile
from nibble.trainer import checkpoints
from nibble.trainer.orchestrator import checkpoint_recorder
from nibble.trainer.placement.disk_space import checkpoint_counts
from nibble.trainer.placement.dry_run import plan_and_forecast
from nibble.trainer.placement.engine_choice import Software
from nibble.trainer.placement.engines_only import place_engines
from tests.cli.test_reading import command


def planned(*words):
    return json.loads(command("plan", "--parameters", "7b", "--gpu", "h100", "gpus=8", *words, "--json").stdout)


def test_hours_and_cost_are_for_the_whole_run():
    short, long = planned("schedule.updates=100"), planned("schedule.updates=1000", "cost.gpu_hour=3")
    assert long["hours"] == pytest.approx(10 * short["hours"])
    assert long["cost"] == pytest.approx(long["hours"] * 8 * 3)
    assert long["hours"] < long["hours_at_limit"]
    # Three checkpoints are kept while a fourth is written, and each has fp32 weights with AdamW's two moments.
    assert long["disk_bytes"] == pytest.approx(4 * 12 * 7e9, rel=0.05)


def test_a_short_slow_run_has_room_for_the_checkpoints_that_the_clock_calls_for():
    """An update takes about 270 s, so every sixth is saved. Three may be held while a fourth is written."""
    slow = ("schedule.updates=45", "sampling.max_new_tokens=32768")
    assert "4 checkpoints" in planned(*slow)["disk_parts"]
    assert "1 checkpoint " in planned(*slow, "schedule.checkpoint_minutes=1000")["disk_parts"]


@pytest.mark.parametrize("seed", range(60))
def test_the_count_of_checkpoints_covers_what_the_trainer_keeps(seed, tmp_path, monkeypatch):
    """The trainer's own rules save and delete here, on a made-up clock, with the monitor seven steps behind."""
    rng, clock = random.Random(seed), SimpleNamespace(now=0.0)
    given = {"updates": rng.randint(1, 120), "checkpoint_every": rng.choice([1, 3, 10, 50])}
    settings = Settings(schedule=given | {"keep_checkpoints": rng.randint(1, 3)})
    schedule, seconds = settings.schedule, 3 * 1000 ** rng.random()
    monkeypatch.setattr(checkpoint_recorder, "time", SimpleNamespace(monotonic=lambda: clock.now))
    job = SimpleNamespace(out=tmp_path, monitored=True, settings=settings)
    run = SimpleNamespace(job=job, updates_made=0, logger=Mock())
    recorder, most = checkpoint_recorder.CheckpointRecorder(run), 0
    monkeypatch.setattr(recorder, "_start", lambda work: work())
    for step in range(1, schedule.updates + 1):
        run.updates_made, clock.now, last = step, step * seconds, step == schedule.updates
        if last or recorder.is_due(seconds):
            checkpoints.folder(tmp_path, step).mkdir(parents=True)
            most = max(most, len(checkpoints.saved(tmp_path)))
            StateFile(tmp_path).write(MonitorState(1, clean_step=step - 7))
            recorder.record(step, last=last)
    assert most <= sum(counts := checkpoint_counts(schedule, seconds)) <= most + schedule.keep_checkpoints + 1
    assert min(counts) >= 0


def test_weights_that_are_saved_during_an_evaluation_are_counted():
    evaluated = ("schedule.updates=100", "eval.dataset=aime2024", "eval.every=10")
    assert "other weights" not in planned(*evaluated)["disk_parts"]  # with NCCL, the learner waits
    by_files = planned(*evaluated, "placement.transfer=files"), planned(*evaluated[:2], "placement.transfer=files")
    assert by_files[0]["disk_bytes"] - by_files[1]["disk_bytes"] == pytest.approx(4 * 7e9, rel=0.05)


def test_the_ledger_holds_no_more_of_an_answer_than_its_conversation_allows():
    short = ("tools=calculator", "turns.max_tokens=256", "sampling.max_new_tokens=8192", "schedule.updates=500")
    assert "a ledger of 195 MB" in planned(*short)["disk_parts"]  # 256,000 rollouts of 64 tokens


def test_adapters_on_their_way_to_the_engines_are_counted():
    few, many = (planned("lora.rank=64", "schedule.updates=40", f"schedule.max_staleness={n}") for n in (2, 8))
    assert many["disk_bytes"] - few["disk_bytes"] == pytest.approx(6 * few["checkpoint_bytes"] / 4)


def test_answers_that_cannot_end_early_are_planned_at_their_limit():
    found = planned("sampling.ignore_eos=true")
    assert found["hours"] == found["hours_at_limit"] > planned()["hours"]


@pytest.mark.parametrize("gpus", [0, 1, 2])
@pytest.mark.parametrize("tokens", [2, 64, 192, 768])
def test_a_conversation_that_is_shorter_than_the_limit_of_one_turn_takes_a_positive_time(gpus, tokens):
    hardware = ["--gpu", "h100"] if gpus else []
    words = [f"gpus={gpus}", "tools=calculator", f"turns.max_tokens={tokens}", "sampling.max_new_tokens=1024"]
    found = json.loads(command("plan", "--parameters", "135m", *hardware, *words, "batch.prompts=2", "--json").stdout)
    assert 0 < found["hours"] < found["hours_at_limit"]


@pytest.mark.parametrize("config", ["MptConfig", "GPTNeoConfig", "XGLMConfig"])
def test_a_model_with_its_own_names_for_its_size_is_planned_with_a_warning(config, tmp_path):
    import transformers

    getattr(transformers, config)().save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").touch()
    for hardware in (["gpus=0"], ["gpus=1", "--gpu", "h100"]):
        shown = command("plan", f"model={tmp_path}", *hardware).stdout
        assert "estimates of memory, time and disk" in shown
        assert "time, cost and disk space cannot be estimated" in shown
    with pytest.raises(nibble.ConfigError, match="which the planner needs to split GPUs"):
        plan_and_forecast({"model": tmp_path, "gpus": 2}, gpu="h100")
    job = prepare({"model": tmp_path, "reward": lambda answer: 1, "dataset": ["1?"], "gpus": 0})
    assert "too low" in job.plan.warnings[0]


def test_the_dataset_gives_the_number_of_updates(tmp_path):
    (tmp_path / "rows.csv").write_text("prompt\n" + "".join(f"{n}?\n" for n in range(201)))
    assert planned(f"dataset={tmp_path / 'rows.csv'}", "batch.prompts=2")["updates"] == 101
    assert "could not be read" in planned(f"dataset={tmp_path / 'absent.csv'}")["assumptions"][-1]


@pytest.fixture
def with_free_space(monkeypatch, tmp_path):
    """Prepares a run of 4 updates, whose one checkpoint takes 1.2 MB, on a disk that reports so many free bytes."""
    (model := tmp_path / "model").mkdir()
    (model / "model.safetensors").touch()
    config = {"hidden_size": 64, "num_hidden_layers": 2, "vocab_size": 16, "intermediate_size": 172}
    (model / "config.json").write_text(json.dumps(config))
    usage = shutil.disk_usage(tmp_path)

    def prepared(free, **more):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=free))
        given = {"model": model, "reward": lambda answer: 1, "dataset": ["1?"], "gpus": 0, "out": tmp_path / "run"}
        return prepare(given | {"schedule": {"updates": 4}} | more)

    return prepared


def test_a_run_whose_checkpoints_cannot_fit_is_refused(with_free_space, tmp_path):
    with pytest.raises(nibble.ConfigError, match=r"out: its disk has 1\.0 MB free.*1 checkpoint of 1\.2 MB"):
        with_free_space(1e6)
    assert not (tmp_path / "run").exists()
    with pytest.raises(nibble.ConfigError, match=r"1 checkpoint of .*; make room, or use another disk"):
        with_free_space(1e6, schedule={"updates": 4, "checkpoint_minutes": 1e-6})


def test_a_doubtful_run_or_a_resume_is_only_warned(with_free_space):
    assert with_free_space(2e6).plan.warnings == ()
    assert "1.3 MB free" in with_free_space(1.3e6).plan.warnings[0]
    assert "1.0 MB free" in with_free_space(1e6, resume=True).plan.warnings[0]


def test_a_run_that_lacks_room_for_timed_checkpoints_is_warned(with_free_space):
    [warning] = with_free_space(2e6, schedule={"updates": 4, "checkpoint_minutes": 1e-6}).plan.warnings
    assert re.search(r"4 checkpoints of 1\.2 MB.*raise schedule\.checkpoint_minutes", warning)


def evaluation_plan(parameters, gpus, adapter=None, **changes):
    model = replace(Model("described", None, Shape.typical(parameters), None, thinks=False), adapter=adapter)
    machine, problems = Machine(8, gpus, gpu=GPUS["h100"]), Problems()
    settings = with_defaults(Settings().changed(changes), model, 0, machine)
    return place_engines(settings, model, machine, Software(True, True), False, problems)[1], problems


def test_an_evaluation_gives_every_gpu_to_engines():
    small, large = evaluation_plan(7e9, 1)[0], evaluation_plan(70e9, 8)[0]
    assert "Learner" not in str(small)
    assert small.engines == 1
    assert large.engines * large.tensor_parallel == 8
    assert large.tensor_parallel > 1
    assert "do not fit 1 GPU" in evaluation_plan(70e9, 1)[1]["gpus"]


def test_an_adapter_is_never_evaluated_on_an_engine_that_would_leave_it_out():
    adapter = StartingAdapter("folder", {})
    assert evaluation_plan(7e9, 1, adapter)[0].engine == "torch"
    assert (
        "without its adapter" in evaluation_plan(7e9, 1, adapter, **{"placement.engine": "vllm"})[1]["placement.engine"]
    )
