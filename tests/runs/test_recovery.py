"""Runs that are stopped, killed or lose a worker, and go on."""

import asyncio
import signal
import time

import pytest

import nibble
from tests.core.ledger.samples import column, rows
from tests.waiting import until

UPDATES = 12


@pytest.fixture
def held(arguments, tmp_path):
    """A run whose reward waits while the file `hold` exists, from the sixth update's first prompt on."""
    marks = tmp_path / "marks"
    marks.mkdir()

    def reward(answer, prompt):
        (marks / prompt).touch()
        while (tmp_path / "hold").exists() and len(list(marks.iterdir())) > 24:
            time.sleep(0.05)
        return None if prompt == "7?" else len(set(answer))

    (tmp_path / "hold").touch()
    schedule = {"updates": UPDATES, "checkpoint_every": 3, "max_staleness": 0}
    changes = {"reward": reward, "dataset": [f"{n}?" for n in range(4 * UPDATES + 1)], "schedule": schedule}
    return (
        arguments | changes | {"monitor": False, "grading": {"timeout": 600}, "eval": {"dataset": ["3?"], "every": 2}}
    )


def start(arguments):
    run = nibble.train(**arguments)
    marks = arguments["out"].with_name("marks")
    until(lambda: len(list(marks.iterdir())) > 24 and len(run.sql("from steps")) >= 4)
    return run


def release(arguments):
    arguments["out"].with_name("hold").unlink(missing_ok=True)


def assert_whole(run):
    assert (run.status, run.verify(checkpoints=True).ok) == ("finished", True)
    assert column(run.path, "select step from steps") == list(range(1, UPDATES + 1))
    assert column(run.path, "select step from evals") == list(range(0, UPDATES + 1, 2))
    assert not list(run.path.glob("checkpoints/.*"))
    once = "select count(distinct prompt), count(distinct group_id), count(*) from rollouts where trained"
    assert rows(run.path, once) == [(4 * UPDATES, 4 * UPDATES, 16 * UPDATES)]
    assert column(run.path, "select distinct count(*) from rollouts where trained group by step") == [16]
    assert column(run.path, "select max(n) from (select count(*) n from rollouts group by group_id)") == [4]


def test_a_killed_and_resumed_run_ends_with_the_weights_of_an_unbroken_one(held, family, tmp_path):
    run = start(held)
    assert "1 of 1 prompts are also in the training set" in column(run.path, "select message from events")[0]
    for process in family():
        process.kill()
    with pytest.raises(nibble.RunError, match="unsealed"):
        run.wait()
    release(held)
    resumed, unbroken = (nibble.train(**held, resume=True), nibble.train(**held | {"out": tmp_path / "unbroken"}))
    assert_whole(resumed.wait())
    assert 4 in column(run.path, "select step from rollouts where reason = 'superseded'")
    ends = [(each.wait().checkpoint / "model.safetensors").read_bytes() for each in (resumed, unbroken)]
    assert ends[0] == ends[1]


def test_each_evaluation_says_whether_it_was_held_out_even_in_a_copy_without_text(held, tmp_path):
    run = start(held)
    run.stop()
    release(held)
    run.wait()
    nibble.train(**held | {"eval": {"dataset": ["3+3?"], "every": 2}}, resume=True, allow_changes=True).wait()
    run.publish(tmp_path / "copy", withhold_text=True, checkpoints=True)
    for place, each in enumerate((run, nibble.open(tmp_path / "copy"))):
        assert [each.evaluation(step).in_training for step in (0, UPDATES)] == [1, 0]
        assert ["not held out" in str(each.evaluation(step)) for step in (0, UPDATES)] == [True, False]
        card = (each.export(tmp_path / f"model{place}").path / "README.md").read_text()
        for text in (str(each.report()), card):
            first, *_, last = (line for line in text.splitlines() if "95% interval" in line)
            assert ("not held out: the training set had 1 of" in first, "not held out" in last) == (True, False)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["bundled", "trl"])
def test_the_count_in_training_follows_what_the_resumed_weights_were_trained_on(arguments, backend):
    if backend == "trl":
        pytest.importorskip("trl")

    def reward(answer):
        time.sleep(0.02)
        return len(set(answer))

    arguments |= {"reward": reward, "backend": backend, "monitor": False, "chat": {"system": "Be brief."}}
    arguments["batch"] = {"prompts": 2, "answers_per_prompt": 4}
    arguments["schedule"] = {"updates": 1000, "checkpoint_every": 1, "keep_checkpoints": 1000}

    def launch(dataset, held_out, **more):
        """Trains for a few updates, and returns the last evaluation's count and the last update."""
        began, resume = time.time(), arguments["out"].exists()
        changes = {"dataset": dataset, "eval": {"dataset": held_out, "every": 1}}
        run = nibble.train(**arguments | changes, resume=resume, allow_changes=resume, **more)
        until(lambda: len(run.sql(f"from evals where step > 0 and epoch(time) > {began}")) >= 5)
        run.stop()
        return run.wait().evaluation().in_training, column(run.path, "select max(step) from steps")[0]

    assert launch(["a?", "b?"], ["A? ", "c?"])[0] == 1
    count, before_c = launch(["x?", "y?"], ["A? ", "c?"], from_step=0)
    assert count == 0
    assert launch(["x?", "y?"], ["A? ", "c?"])[0] == 0, "the count that going back had cleared stays cleared"
    assert launch(["c?", "y?"], ["A? ", "c?"])[0] == 1
    assert launch(["a?", "y?"], ["A? ", "c?"])[0] == 2, "one prompt left the training set, and another joined it"
    assert launch(["z?", "w?"], ["c?", "x?", "new?"])[0] == 2, "new evaluation prompts may have been trained on before"
    assert launch(["z?", "w?"], ["c?", "x?", "new?"], from_step=before_c)[0] == 1


@pytest.mark.slow
def test_a_prompt_stays_counted_when_a_resume_takes_its_prompts_from_another_column(held):
    asked = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "3?"}]
    reworded = [{"role": "user", "content": "three?"}]
    held["dataset"] = [{"question": asked, "reworded": reworded}] * 4
    held["eval"] = {"dataset": [{"question": "3?", "reworded": "3?"}]}
    held["reward"] = lambda answer: time.sleep(0.02) or len(set(answer))
    held["schedule"] = {"updates": 1000}
    for resume, name in enumerate(["question", "reworded"]):
        run = nibble.train(**held, columns={"prompt": name}, resume=bool(resume), allow_changes=bool(resume))
        until(lambda run=run, resume=resume: len(run.sql("from events where kind = 'placement'")) > resume)
        until(lambda run=run: len(run.sql("from steps")) >= 2)
        run.stop()
        run.wait()
    first, second = column(run.path, "select message from events where message like '%not held out' order by time")
    assert "1 of 1 prompts are also in the training set" in first
    assert "1 of 1 prompts are in the training set or were trained on before this resume" in second


@pytest.mark.slow
def test_after_a_preemption_the_prompts_in_flight_are_trained_on_once(held, family):
    held |= {"algorithm": "ppo", "lora": {"rank": 1}, "schedule": held["schedule"] | {"max_staleness": 2}}
    run = nibble.train(**held)
    until(lambda: len(run.sql("from steps")) >= 2)
    for process in family():
        process.send_signal(signal.SIGTERM)
    assert run.wait().status == "stopped"
    release(held)
    with pytest.raises(nibble.ConfigError, match=r"seed.*0.*1"):
        nibble.train(**held, resume=True, seed=1)
    assert_whole(resumed := nibble.train(**held, resume=True).wait())
    assert column(run.path, "select count(*) from rollouts where reason = 'superseded'") == [0]
    assert column(run.path, "select max(staleness) from rollouts")[0] <= 2
    assert (resumed.checkpoint / "merged/model.safetensors").is_file()


@pytest.mark.slow
@pytest.mark.parametrize("role", ["engine", "learner"])
def test_a_killed_worker_is_replaced_and_the_run_finishes(role, held, family):
    run = start(held)
    [victim] = family(f"nibble-{role}")
    if role == "engine":  # so that it dies with work in hand
        victim.suspend()
        release(held)
        time.sleep(3)
    victim.kill()
    until(lambda: column(run.path, "select message from events where kind = 'replaced'"))
    release(held)
    assert_whole(run.wait())
    [told] = column(run.path, "select message from events where kind = 'replaced'")
    assert (told.startswith(f"the {role} was killed by signal 9"), family()) == (True, [])
    assert max(column(run.path, "select logprob_gap from steps")) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("role", ["engine", "learner"])
def test_a_frozen_worker_is_replaced_with_its_stack_logged_and_no_prompt_is_lost(role, held, family):
    held["schedule"] |= {"stall_seconds": 5}
    run = start(held)
    [victim] = family(f"nibble-{role}")
    victim.suspend()
    release(held)
    assert_whole(run.wait())
    [told] = column(run.path, "select message from events where kind = 'replaced'")
    assert told.startswith(f"the {role} showed no progress for 5 s")
    assert 'worker.py", line' in next(run.path.glob(f"logs/{role}*.log")).read_text()
    assert family() == []


@pytest.mark.slow
def test_a_learner_that_hangs_in_the_users_loss_is_replaced_and_its_stack_shows_where(arguments, tmp_path):
    def hanging_loss(logprobs, advantages):
        if logprobs.numel() and advantages.any() and not (tmp_path / "hung").exists():
            (tmp_path / "hung").touch()
            time.sleep(1000)
        return -advantages * logprobs

    schedule = {"updates": 3, "stall_seconds": 5}
    run = nibble.train(**arguments | {"schedule": schedule}, loss={"objective": hanging_loss}).wait()
    assert column(run.path, "select step from steps") == [1, 2, 3]
    assert "in hanging_loss" in (run.path / "logs/learner.log").read_text()


@pytest.mark.parametrize("failure", ["killed", pytest.param("raises", marks=pytest.mark.slow)])
def test_a_run_that_fails_while_it_is_stopping_is_sealed_as_failed(failure, arguments, tmp_path, family):
    def waiting_loss(logprobs, advantages):
        if (tmp_path / "hold").exists():
            (tmp_path / "held").touch()
            while (tmp_path / "hold").exists():
                time.sleep(0.02)
            raise ValueError("no loss")
        return -advantages * logprobs

    arguments |= {"schedule": {"updates": 1000, "patience": 1000}, "monitor": False}
    run = nibble.train(**arguments, loss={"objective": waiting_loss})
    until(lambda: len(run.sql("from steps")))
    (tmp_path / "hold").touch()
    until((tmp_path / "held").exists)
    family("nibble-run")[0].terminate()
    time.sleep(1)  # so that the run is stopping by the time it fails
    family("nibble-learner")[0].kill() if failure == "killed" else (tmp_path / "hold").unlink()
    with pytest.raises(nibble.RunError, match="the learner"):
        run.wait()
    assert run.status == "failed"


@pytest.mark.slow
def test_a_request_to_stop_does_not_hide_the_outage_that_is_ending_the_run(arguments, tmp_path, family):
    hold, held = tmp_path / "hold", tmp_path / "held"

    def waiting_loss(logprobs, advantages):
        while hold.exists():
            held.touch()
            time.sleep(0.02)
        return -advantages * logprobs

    def reward(answer):
        time.sleep(0.1)  # so that groups are still running when the learner is held
        return None if held.exists() else len(set(answer))

    arguments |= {"reward": reward, "schedule": {"updates": 1000, "patience": 1000}, "monitor": False}
    run = nibble.train(**arguments, loss={"objective": waiting_loss})
    until(lambda: len(run.sql("from steps")))
    hold.touch()
    until(lambda: len(run.sql("select distinct group_id from rollouts where reason = 'failed'")) >= 32)
    family("nibble-run")[0].terminate()
    time.sleep(1)  # so that the request arrives before the update in hand is done
    hold.unlink()
    with pytest.raises(nibble.RunError, match="groups in a row failed"):
        run.wait()
    assert run.status == "failed"


def test_a_resume_refuses_a_checkpoint_with_an_added_file(arguments):
    run = nibble.train(**arguments | {"monitor": False}).wait()
    (run.checkpoint / "adapter_config.json").write_text("{}")
    with pytest.raises(nibble.NibbleError, match=r"adapter_config\.json was added"):
        nibble.train(**arguments | {"monitor": False}, resume=True)


@pytest.mark.slow
def test_workers_that_wait_for_a_slow_grader_are_not_replaced_and_checkpoints_come_by_time(arguments):
    def slow(answer, prompt):
        time.sleep(1.0 * (prompt == "3+3?"))
        return len(answer)

    schedule = {"updates": 10, "max_staleness": 0, "stall_seconds": 1.5, "checkpoint_minutes": 0.02}
    schedule |= {"checkpoint_every": 4, "keep_checkpoints": 3}
    run = nibble.train(**arguments | {"reward": slow, "schedule": schedule}, grading={"workers": 1}).wait()
    assert column(run.path, "select message from events where kind = 'replaced'") == []
    assert 3 < len(column(run.path, "select distinct step from checkpoints")) < 10
    assert sorted(int(path.name[-2:]) for path in run.path.glob("checkpoints/*")) == [4, 8, 10]


@pytest.mark.slow
@pytest.mark.parametrize(("version", "lora"), [(2, None), (2, 2), (0, None)])
def test_an_evaluation_that_a_stop_cut_off_is_done_on_resume_with_its_own_weights(version, lora, arguments, tmp_path):
    async def reward(answer, prompt):
        if prompt == "held out":
            with (tmp_path / "asked").open("a") as asked:
                asked.write(".")
            while (tmp_path / "hold").exists() and (tmp_path / "asked").stat().st_size > 4 * version:
                await asyncio.sleep(0.05)
        return len(set(answer))

    (tmp_path / "hold").touch()
    arguments |= {"reward": reward, "schedule": {"updates": 6}, "lora": {"rank": lora}, "monitor": False}
    arguments |= {"eval": {"dataset": ["held out"], "every": 2, "samples": 8}, "grading": {"timeout": 600}}
    arguments |= {"placement": {"transfer": "files"}}  # so that the learner goes on during an evaluation
    run = nibble.train(**arguments)
    until(lambda: len(run.sql("from steps")) > version)
    assert run.stop().status == "stopped"
    assert version not in column(run.path, "select step from evals")
    (tmp_path / "hold").unlink()
    if version:
        [weights] = run.path.glob("checkpoints/.evaluating-*/*.safetensors")
        kept = weights.read_bytes()
        weights.write_bytes(kept[:-4] + bytes([1, 2, 3, 4]))
        with pytest.raises(nibble.NibbleError, match="evaluating-000002 has changed; remove it"):
            nibble.train(**arguments, resume=True)
        weights.write_bytes(kept)
    resumed = nibble.train(**arguments, resume=True).wait()
    assert column(run.path, "select step from evals order by 1") == [0, 2, 4, 6]
    # Every evaluation draws the same random numbers, so the same weights give the same answers twice.
    twice = f"select token_ids, token_logprobs from eval_rollouts where step = {version} order by token_ids"
    found = rows(run.path, twice)
    assert len(found) == 16
    for first, second in zip(found[::2], found[1::2], strict=True):
        assert list(first[1]) == pytest.approx(list(second[1]), abs=1e-4)
    assert resumed.verify(checkpoints=True).ok


@pytest.mark.slow
def test_a_learner_that_cannot_work_fails_the_run_before_any_rollout(arguments):
    run = nibble.train(**arguments, loss={"objective": lambda logprobs: logprobs.sum()})
    with pytest.raises(nibble.RunError, match="a loss for each token"):
        run.wait()
    assert column(run.path, "select count(*) from rollouts") == [0]


@pytest.mark.slow
def test_an_engine_that_cannot_work_fails_the_run_with_the_fix(arguments, family):
    run = nibble.train(**arguments | {"cache": {"gigabytes": 1e-6}})
    with pytest.raises(nibble.RunError, match=r"cache\.gigabytes: .* raise it"):
        run.wait()
    assert (run.status, run.verify().ok, family()) == ("failed", True, [])
