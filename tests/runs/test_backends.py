"""What `nibble.train` promises under every backend. A third party's can be run through it by NIBBLE_TEST_BACKEND."""

import importlib.util
import os
import time

import numpy as np
import pytest
import transformers

import nibble
from nibble.api.prepare import prepare
from tests.core.ledger.samples import column, rows
from tests.docs.samples import sample
from tests.waiting import until

needs_trl = pytest.mark.skipif(not importlib.util.find_spec("trl"), reason='needs TRL: pip install ".[trl]"')
OTHERS = os.environ.get("NIBBLE_TEST_BACKEND", "").split()


@pytest.fixture(params=["bundled", pytest.param("trl", marks=needs_trl), *OTHERS])
def call(request, arguments):
    return arguments | {"backend": request.param}


@pytest.mark.slow
def test_it_learns_and_records_every_rollout_with_no_failure_as_a_score(call):
    def reward(answer, prompt):
        if len(answer) % 5 == 0 and "q" in answer:
            raise nibble.SandboxError("down")
        return sum(map(str.isdigit, answer)) / 8

    more = {"reward": reward, "schedule": {"updates": 16}, "batch": {"prompts": 4}}
    run = nibble.train(**call | more, eval={"dataset": ["0+0?", "2?"], "samples": 2}).wait()
    assert (run.status, run.verify(checkpoints=True).ok, run.config["backend"]) == ("finished", True, call["backend"])
    assert rows(run.path, "select step, count(*) from rollouts group by 1 order by 1") == [
        (n, 32) for n in range(1, 17)
    ]
    assert column(run.path, "select distinct count(*) from rollouts group by step, group_id") == [8]
    failed = "select distinct outcome, trained, reward from rollouts where fault = 'infrastructure'"
    assert rows(run.path, failed) == [("sandbox_error", False, None)]
    assert max(np.abs(column(run.path, "select sum(advantage) from rollouts group by step, group_id"))) < 1e-3
    rewards = column(run.path, "select reward from steps")
    assert rewards == pytest.approx(column(run.path, "select avg(reward) from rollouts group by step order by step"))
    assert np.mean(rewards[-3:]) > np.mean(rewards[:2]) + 0.15
    assert rows(run.path, "select step, samples + failed, in_training from evals") == [(0, 4, 1), (16, 4, 1)]
    assert transformers.AutoModelForCausalLM.from_pretrained(run.checkpoint).config.model_type == "llama"
    weights, config = (run.checkpoint / name for name in ("model.safetensors", "config.json"))
    assert weights.stat().st_mode == config.stat().st_mode  # which follows the umask
    exported = run.export(run.path.with_name("exported")).path
    assert transformers.AutoTokenizer.from_pretrained(exported).chat_template
    assert (exported / "model.safetensors").read_bytes() == weights.read_bytes()


@pytest.mark.slow
def test_it_stops_at_a_checkpoint_and_resumes(call):
    call |= {"reward": lambda answer: time.sleep(0.05) or len(set(answer)), "schedule": {"updates": 12}}
    run = nibble.train(**call)
    until(lambda: len(run.sql("from steps")) >= 2)
    assert (run.stop().status, run.verify().ok) == ("stopped", True)
    assert run.checkpoint.name == f"step-{len(run.sql('from steps')):06d}"
    assert nibble.train(**call, resume=True).wait().status == "finished"
    assert column(run.path, "select step from steps") == list(range(1, 13))
    assert nibble.open(run.path).checkpoint.name == "step-000012"
    assert column(run.path, "select count(*) from rollouts where trained") == [12 * 16]


@pytest.mark.slow
def test_it_goes_back_to_an_earlier_checkpoint(call):
    schedule = {"updates": 12, "checkpoint_every": 2, "keep_checkpoints": 9}
    call |= {"reward": lambda answer: time.sleep(0.05) or len(set(answer)), "schedule": schedule}
    run = nibble.train(**call)
    until(lambda: len(run.sql("from steps")) >= 4)
    run.stop()
    assert nibble.train(**call, resume=True, from_step=2).wait().verify(checkpoints=True).ok
    assert column(run.path, "select step from steps") == list(range(1, 13))
    assert column(run.path, "select min(step) from rollouts where reason = 'superseded'") == [3]


@pytest.mark.slow
def test_the_checkpoint_that_an_alarm_names_outlives_the_newer_ones(call, tmp_path):
    def reward(answer):
        time.sleep(0.02)
        if (tmp_path / "broken").exists() and len(set(answer)) % 2:
            raise nibble.SandboxError("down")
        return len(set(answer))

    schedule = {"updates": 1000, "checkpoint_every": 1, "keep_checkpoints": 1}
    run = nibble.train(**call | {"reward": reward, "schedule": schedule, "optimizer": {"lr": 1e-6}})
    try:
        until(lambda: len(run.sql("from steps")) >= 4)
        (tmp_path / "broken").touch()
        until(lambda: len(run.sql("from steps where step > 8 + (select min(step) from alarms)")))
    finally:
        run.stop()
    [named] = column(run.path, "select checkpoint from alarms")
    assert set(run.path.glob("checkpoints/step-*")) == {run.path / named, run.checkpoint}


def test_trl_refuses_what_it_cannot_honour_and_its_config_claims_none_of_it(arguments):
    asked = {"backend": "trl", "algorithm": "ppo", "cache": {"gigabytes": 1}, "schedule": {"max_staleness": 2}}
    with pytest.raises(nibble.ConfigError) as caught:
        prepare(arguments | asked | {"tools": [len]})
    fields = {problem.partition(":")[0] for problem in caught.value.problems}
    assert fields - {"backend"} == {"algorithm", "cache.gigabytes", "schedule.max_staleness", "tools"}
    if importlib.util.find_spec("trl"):
        manifest = prepare(arguments | {"backend": "trl"}).config_fingerprint.manifest
        assert (b'"max_staleness":0' in manifest, b"keep_on_update" in manifest) == (True, False)


def test_a_package_adds_a_backend_through_an_entry_point(tiny, tmp_path, monkeypatch):
    (tmp_path / "echo_backend.py").write_text(sample("backend"))
    (about := tmp_path / "echo-1.0.dist-info").mkdir()
    (about / "METADATA").write_text("Name: echo\nVersion: 1.0\n")
    (about / "entry_points.txt").write_text("[nibble.backends]\necho = echo_backend:Echo\n")
    monkeypatch.syspath_prepend(tmp_path)
    fields = {"model": tiny, "reward": lambda answer: len(answer), "dataset": ["a"], "out": tmp_path / "run"}
    with pytest.raises(nibble.ConfigError, match="did you mean 'echo'"):
        nibble.train(**fields, backend="eco")
    with pytest.raises(nibble.ConfigError, match="seed: the backend echo would ignore it"):
        nibble.train(**fields, backend="echo", seed=1)
    run = nibble.train(**fields, backend="echo", schedule={"updates": 2}).wait()
    assert (run.verify().ok, rows(run.path, "select step, reward from rollouts")) == (True, [(1, 2.0), (2, 2.0)])
