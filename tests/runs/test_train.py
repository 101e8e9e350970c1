"""Whole runs, in real processes, on tiny models."""

import json
import math
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import nibble
from tests.tiny import END, OTHER_END, START, save_tiny
from tests.waiting import until

NIBBLE = Path(sys.executable).with_name("nibble")


def rows(run, query):
    return list(run.sql(query).itertuples(index=False, name=None))


def has_updated(out):
    return (out / "logs").exists() and len(nibble.open(out).sql("select * from steps")) > 0


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    def reward(answer, kind):
        if kind == "broken" or answer.startswith("a"):
            raise KeyError("no such rubric")
        return math.nan if answer.startswith("b") else {"reward": sum(map(str.isdigit, answer)) / 8, "n": len(answer)}

    prompts = [{"prompt": f"{n}+{n}?", "kind": "broken" if n == 0 else "fine"} for n in range(30)]
    return nibble.train(
        model=tiny,
        reward=reward,
        dataset=[*prompts, {"prompt": "long " * 30, "kind": "fine"}],
        gpus=0,
        out=tmp_path_factory.mktemp("trained") / "run",
        sampling={"max_new_tokens": 8, "max_prompt_tokens": 64},
        batch={"prompts": 6},
        schedule={"updates": 24, "max_staleness": 2, "checkpoint_every": 5, "keep_checkpoints": 2},
        optimizer={"lr": 5e-3},
        placement={"engines": 2},
        eval={
            "dataset": [{"prompt": f"{n}+1.", "kind": "fine"} for n in range(20)],
            "every": 10,
            "samples": 4,
            "threshold": 0.7,
        },
    ).wait()


def test_training_raises_held_out_accuracy(trained):
    evals = trained.sql("select * from evals order by step")
    assert list(evals.step) == [0, 10, 20, 24]
    assert evals.accuracy.iloc[-1] > evals.accuracy.iloc[0] + 0.5
    assert list(evals.samples + evals.failed) == [80] * 4


def test_an_evaluation_uses_the_weights_of_its_step_alone(trained):
    assert rows(trained, "select distinct step - unnest(token_versions) from eval_rollouts") == [(0,)]


def test_no_trained_token_is_staler_than_allowed(trained):
    ages = rows(trained, "select step - 1 - list_min(token_versions), staleness from rollouts where trained")
    assert all(age == staleness for age, staleness in ages)
    assert (min(ages)[0], max(ages)[0]) == (0, 2)


def test_every_update_has_its_groups_whole(trained):
    query = """select step, count(distinct group_id), count(*) from rollouts
               where group_id in (select group_id from rollouts where trained) group by 1 order by 1"""
    assert rows(trained, query) == [(step, 6, 48) for step in range(1, 25)]


def test_failures_have_a_row_but_no_reward_and_stay_out_of_the_baseline(trained):
    table = trained.sql("select * from rollouts")
    failed = table[table.outcome == "grader_error"]
    assert set(failed.index) == set(table[(table.prompt == "0+0?") | table.completion.str.match("a|b")].index)
    assert failed.error.str.contains("returned nan").any()
    assert failed.error.str.contains("KeyError: 'no such rubric'").any()
    assert failed[["reward", "advantage"]].isna().all(axis=None)
    assert set(zip(failed.trained, failed.reason, failed.fault, strict=True)) == {(False, "failed", "infrastructure")}
    for _, group in table[table.outcome != "grader_error"].groupby("group_id"):
        assert group.trained.all()
        expected = (group.reward - group.reward.mean()) / (group.reward.std(ddof=0) or 1)
        np.testing.assert_allclose(group.advantage, expected, atol=1e-6)


def test_either_end_token_completes_an_answer_and_the_limit_truncates_it(trained):
    graded = "from rollouts where reward is not null and outcome ="
    assert set(rows(trained, f"select token_ids[-1] {graded} 'completed'")) == {(END,), (OTHER_END,)}
    assert rows(trained, f"select distinct completion_tokens, fault {graded} 'truncated'") == [(8, "model")]


def test_a_prompt_has_one_start_token(trained, tiny):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    assert tokenizer.encode("<s>1+1?\n=")[:2] == [START, START]  # the trap
    assert rows(trained, "select distinct prompt_tokens from rollouts where prompt = '1+1?'") == [(7,)]


def test_warnings_name_the_long_prompt_and_the_first_error_and_nothing_else(trained):
    long, error = (
        message for (message,) in rows(trained, "select message from events where kind = 'warning' order by time")
    )
    assert long == "dataset: 1 of 31 prompts are over 64 tokens and are left out (row 31)"
    assert error.startswith("first grader_error")


def test_both_engines_get_every_version_of_the_weights(trained):
    assert rows(trained, "select count(*) from events where kind = 'weights' and logprob_gap < 0.05") == [(50,)]


def test_the_last_checkpoint_loads_in_transformers_and_is_the_model_that_was_evaluated(trained):
    assert sorted(path.name for path in (trained.path / "checkpoints").iterdir()) == ["step-000020", "step-000024"]
    model = transformers.AutoModelForCausalLM.from_pretrained(trained.checkpoint)
    tokenizer = transformers.AutoTokenizer.from_pretrained(trained.checkpoint)
    for prompt, ids, sampled in rows(
        trained, "select prompt, token_ids, token_logprobs from eval_rollouts where step = 24 limit 5"
    ):
        start = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
        logits = model(torch.tensor([[*start["input_ids"], *ids]])).logits[0, -len(ids) - 1 : -1].detach()
        np.testing.assert_allclose(logits.log_softmax(-1)[range(len(ids)), list(ids)], sampled, atol=0.15)


def test_the_ledger_verifies_until_one_byte_flips(trained, tmp_path):
    assert trained.verify().ok
    copy = shutil.copytree(trained.path / "ledger", tmp_path / "ledger")
    victim = max(copy.rglob("*.parquet"), key=lambda path: path.stat().st_size)
    data = bytearray(victim.read_bytes())
    data[len(data) // 2] ^= 1
    victim.chmod(0o600)
    victim.write_bytes(data)
    result = nibble.open(copy).verify()
    assert not result.ok
    assert victim.name in str(result.problems)


def test_watch_and_report_show_the_run(trained, capsys):
    nibble.open(trained.path).watch()
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[1] for line in lines if line.startswith("update")] == [f"{n}/24" for n in range(1, 25)]
    assert (lines[-2].startswith("accuracy"), lines[-1]) == (True, "finished")
    report = trained.report()
    assert (report.updates, report.cost, report.status) == (24, 0, "finished")
    assert report.rollouts == len(trained.sql("select id from rollouts"))
    assert f"{report.accuracy:.1%} after update 24" in str(report)


@pytest.mark.slow
def test_a_synchronous_run_with_a_seed_repeats_exactly(arguments, tmp_path):
    def reward(answer, prompt):
        time.sleep(os.urandom(1)[0] / 50_000)  # so that grades arrive in another order each time
        return None if prompt.startswith("1") else sum(map(str.isdigit, answer))

    same = arguments | {
        "reward": reward,
        "schedule": {"updates": 4, "max_staleness": 0},
        "eval": {"dataset": ["2?"], "every": 1},
    }
    runs = [nibble.train(**same | {"out": tmp_path / str(n), "seed": seed}) for n, seed in enumerate([1, 1, 2])]
    first, again, other = ((run.wait().checkpoint / "model.safetensors").read_bytes() for run in runs)
    assert first == again != other
    assert rows(runs[0], "select distinct staleness from rollouts where trained") == [(0,)]


@pytest.mark.slow
def test_another_architecture_takes_the_slow_path_and_says_so(arguments, tmp_path):
    model = save_tiny(tmp_path / "gpt2", "gpt2", template=None)
    run = nibble.train(**arguments | {"model": model, "schedule": {"updates": 15}}).wait()
    ((warning,),) = rows(run, "select message from events where kind = 'warning'")
    assert "slow path" in warning
    assert run.report().last_reward > run.report().first_reward + 0.2


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mistral", "gemma3", "qwen3_moe", "gpt_oss", "qwen3_5"])
def test_each_architecture_learns_and_its_checkpoint_loads(kind, arguments, tmp_path):
    """`gemma3` and `qwen3_5` are multimodal checkpoints."""
    model, updates = save_tiny(tmp_path / kind, kind), 30
    run = nibble.train(**arguments | {"model": model, "schedule": {"updates": updates}}, monitor=False).wait()
    assert rows(run, "select message from events where kind = 'warning'") == []
    assert run.report().last_reward > run.report().first_reward + 0.2
    before, after = (transformers.AutoModelForCausalLM.from_pretrained(folder) for folder in (model, run.checkpoint))
    moved = (after.lm_head.weight - before.lm_head.weight).abs().max()
    assert 0 < moved < updates * 5e-3 * 1.5  # AdamW's steps are about the learning rate, so this is no fresh head


@pytest.mark.slow
def test_an_answer_that_kills_its_grader_gets_its_groups_floor(arguments):
    def reward(answer):
        return os.abort() if answer.startswith(tuple("abcd")) else -1.0 - len(answer) % 3

    run = nibble.train(**arguments | {"reward": reward, "schedule": {"updates": 2}}).wait()
    query = """select fault, trained, reward = (select min(reward) from rollouts o
               where o.group_id = r.group_id and outcome != 'crashed') from rollouts r where outcome = 'crashed'"""
    assert set(rows(run, query)) == {("model", True, True)}


def test_a_run_whose_every_rollout_fails_stops_and_says_why(arguments, family):
    run = nibble.train(**arguments | {"reward": lambda answer: 1 / 0})
    with pytest.raises(nibble.RunError, match=r"groups in a row failed \(grader_error: ZeroDivisionError"):
        run.wait()
    assert (run.status, run.verify().ok, family()) == ("failed", True, [])
    assert rows(run, "select count(reward), bool_or(trained) from rollouts") == [(0, False)]


@pytest.mark.slow
def test_a_run_whose_every_group_ties_stops_and_says_why(arguments):
    tied = {"reward": lambda answer: 1, "schedule": {"updates": 50, "patience": 3}, "eval": {"dataset": ["1?"]}}
    run = nibble.train(**arguments | tied).wait()
    assert (run.status, "every group's rewards tied" in run.reason) == ("stopped", True)
    assert rows(run, "select step from evals order by 1") == [(0,), (3,)]


ENDLESS = {"schedule": {"updates": 100_000, "patience": 100_000}}


def test_stop_ends_at_a_checkpoint_with_every_rollout_accounted_for(arguments, family):
    slow = lambda answer: time.sleep(0.05) or len(set(answer))  # noqa: E731
    run = nibble.train(**arguments | ENDLESS | {"reward": slow})
    until(lambda: has_updated(run.path))
    run.stop()
    ((last,),) = rows(run, "select max(step) from steps")
    assert (run.status, run.verify().ok, run.checkpoint.name, family()) == ("stopped", True, f"step-{last:06d}", [])
    assert rows(run, "select distinct count(*) from rollouts group by group_id") == [(4,)]
    assert rows(run, "select distinct step, reason from rollouts where not trained") == [(last + 1, "stopped")]
    assert rows(run, "select count(*) > 0, count(reward) from rollouts where outcome = 'cancelled'") == [(True, 0)]


def script(tiny, tmp_path, updates, last_line):
    """A user's script, with no `__main__` guard and a closure for a reward, leading a process group."""
    (tmp_path / "script.py").write_text(
        "import nibble\n"
        "def make(scale): return lambda answer: scale * len(set(answer))\n"
        f"run = nibble.train({str(tiny)!r}, make(2), ['a', 'b'], gpus=0, out='run', sampling={{'max_new_tokens': 8}},\n"
        f"                   schedule={{'updates': {updates}, 'patience': 100000}})\n{last_line}\n"
    )
    command = [sys.executable, "script.py"]
    return subprocess.Popen(command, cwd=tmp_path, start_new_session=True, preexec_fn=_default_sigint)


def _default_sigint():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background job inherits it ignored


@pytest.mark.slow
def test_the_interpreter_waits_for_the_run_at_exit(tiny, tmp_path, family):
    assert script(tiny, tmp_path, 2, "").wait() == 0
    assert (nibble.open(tmp_path / "run").status, family()) == ("finished", [])


@pytest.mark.parametrize(
    "last_line", ["run.watch()", *(pytest.param(line, marks=pytest.mark.slow) for line in ("run.wait()", ""))]
)
def test_ctrl_c_leaves_a_sealed_run_and_no_process(last_line, tiny, tmp_path, family):
    process = script(tiny, tmp_path, 100_000, last_line)
    until(lambda: has_updated(tmp_path / "run"))
    os.killpg(process.pid, signal.SIGINT)
    if last_line == "run.watch()":  # the first only leaves the view
        updates = len(nibble.open(tmp_path / "run").sql("from steps"))
        until(lambda: len(nibble.open(tmp_path / "run").sql("from steps")) > updates + 20)
        os.killpg(process.pid, signal.SIGINT)
    process.wait()
    run = nibble.open(tmp_path / "run")
    assert (run.status, run.verify().ok, family()) == ("stopped", True, [])


@pytest.mark.slow
def test_killing_the_users_process_stops_the_run(tiny, tmp_path, family):
    process = script(tiny, tmp_path, 100_000, "run.wait()")
    until(lambda: has_updated(tmp_path / "run"))
    process.kill()
    process.wait()
    until(lambda: not family())
    assert nibble.open(tmp_path / "run").verify().ok


@pytest.mark.slow
def test_killing_the_orchestrator_leaves_an_intact_ledger_and_no_process(arguments, family):
    run = nibble.train(**arguments | ENDLESS)
    until(lambda: has_updated(run.path))
    family("nibble-run")[0].kill()
    with pytest.raises(nibble.RunError, match="left the ledger unsealed"):
        run.wait()
    until(lambda: not family())
    assert (run.verify().intact, run.verify().sealed) == (True, False)


def test_the_command_trains_from_a_file(tiny, tmp_path):
    (tmp_path / "grading.py").write_text("def score(answer, reference):\n    return answer.count(reference)\n")
    (tmp_path / "rows.jsonl").write_text('{"question": "1+1?", "answer": "2"}\n')
    (tmp_path / "run.toml").write_text(f'model = "{tiny}"\nreward = "grading.py:score"\ndataset = "rows.jsonl"\n')
    command = [NIBBLE, "train", "run.toml", "schedule.updates=2", "sampling.max_new_tokens=8", "--json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    report = json.loads(done.stdout)
    assert (report["status"], report["updates"], report["rollouts"]) == ("finished", 2, 128)
    assert (tmp_path / report["path"]).parent == tmp_path / "runs"

    wrong = subprocess.run([*command, "sampling.temprature=1"], cwd=tmp_path, capture_output=True, text=True)
    assert wrong.returncode != 0
    assert "did you mean sampling.temperature?" in wrong.stderr
    assert "Traceback" not in wrong.stderr
