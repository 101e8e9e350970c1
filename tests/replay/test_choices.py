"""What the auditor chooses: steps, a sample, a published copy, and going on after an interruption."""

import json
import shutil

import pytest
from typer.testing import CliRunner

import nibble
from nibble.cli import app
from nibble.core.cache import user_cache
from nibble.replay import workspace
from tests.core.ledger.samples import column


def command(*words):
    return CliRunner().invoke(app, ["replay", *map(str, words)])


def test_an_honest_run_agrees_in_every_rollout_update_checkpoint_and_evaluation(honest):
    done = command(honest.path, "--json")
    result = json.loads(done.stdout)
    assert done.exit_code == 0
    expected = {"ok": True, "checked": 56, "seeded": 56, "disagree": [], "unchecked": {}, "updates": 6}
    assert {name: result[name] for name in expected} == expected
    assert result["weights"] == [{"step": n, "distance": pytest.approx(0, abs=2e-3), "ok": True} for n in (2, 4, 6)]
    assert [each["accuracy"] for each in result["evals"] if each["ok"]] == column(
        honest.path, "select accuracy from evals"
    )


def test_a_lie_gives_the_status_1_and_names_its_rollout(lab):
    rollout = lab.find("rollout", step=2)[0]
    rollout["completion"] = "no"
    done = command(lab.sign().path, "--steps", "2")
    assert done.exit_code == 1
    assert f"step 2, rollout {rollout['id']}: its recorded answer" in done.stdout


def test_steps_start_from_the_checkpoint_before_them(honest):
    result = honest.replay(steps="3:4")
    assert result.ok
    assert (result.updates, [each.step for each in result.weights]) == (2, [4])
    assert result.unchecked == {"outside the chosen steps": 40}
    assert result.notes == ["the checkpoints of these steps were taken on trust: 2"]
    assert str(result).startswith("AGREES:")


@pytest.mark.slow
def test_a_seed_fixes_the_sample_and_its_estimate_covers_the_run(lab):
    for rollout in lab.find("rollout"):
        rollout["completion"] = "no"
    run = lab.sign()
    first, again, other = (run.replay(sample=10, seed=seed) for seed in (1, 1, 2))
    assert first.disagree == again.disagree != other.disagree
    assert (first.checked, first.unchecked) == (10, {"not in the sample": 46})
    assert first.estimate.low < 48 / 56 < first.estimate.high


def test_a_sample_without_a_seed_says_which_it_drew(honest):
    result = honest.replay(steps="1:2", sample=3)
    assert honest.replay(steps="1:2", sample=3, seed=result.seed) == result


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--steps 5:2", "--steps"),
        ("--steps 70:80", "go from 0 to 6"),
        ("--sample 0", "--sample"),
        ("--seed 1", "give sample too"),
        ("--device tpu", "--device"),
        ("--model /no/such/model", "--model"),
    ],
)
def test_wrong_usage_gives_the_status_2(honest, words, said):
    done = command(honest.path, *words.split())
    assert done.exit_code == 2
    assert said in done.stderr


def test_an_interrupted_replay_goes_on_and_gives_the_same_result(honest, monkeypatch):
    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    whole, seen = honest.replay(), []
    monkeypatch.setattr(workspace, "SAVE_SECONDS", 0)
    monkeypatch.setattr(workspace, "_SAVING_SHARE", 1e9)
    with pytest.raises(KeyboardInterrupt):
        honest.replay(progress=interrupt)
    assert honest.replay(progress=lambda done, total: seen.append(done / total)) == whole
    assert (min(seen) > 0.3, seen[-1]) == (True, 1)
    assert list((user_cache() / "replays").iterdir()) == []


def test_a_published_archive_with_checkpoints_replays_from_one(honest, tiny, tmp_path):
    done = CliRunner().invoke(app, ["publish", str(honest.path), str(tmp_path / "a.zip"), "--checkpoints"])
    assert done.stdout.endswith(" --checkpoints\n")  # the command for readers
    copy = nibble.open(tmp_path / "a.zip")
    result = copy.replay(shutil.copytree(tiny, tmp_path / "own"), steps=(5, 6))
    assert result.ok
    assert (result.updates, [each.step for each in result.weights]) == (2, [6])
    assert copy.verify(checkpoints=True).checkpoint_files == honest.verify(checkpoints=True).checkpoint_files


def test_a_copy_without_checkpoints_replays_from_the_base_model_and_says_that_none_was_compared(honest, tmp_path):
    honest.publish(tmp_path / "copy")
    result = nibble.open(tmp_path / "copy").replay()
    assert (result.checked, result.disagree, result.weights) == (56, [], [])
    assert "were compared with none" in str(result)


def test_a_changed_checkpoint_is_not_published(lab, tmp_path):
    (lab.out / "checkpoints/step-000002/model.safetensors").write_bytes(b"other")
    with pytest.raises(nibble.LedgerError, match="has changed since it was recorded"):
        nibble.open(lab.out).publish(tmp_path / "copy", checkpoints=True)
    assert not (tmp_path / "copy").exists()


def test_a_copy_with_no_text_is_no_pass(honest, tiny, tmp_path):
    honest.publish(tmp_path / "facts", withhold_text=True, checkpoints=True)
    done = command(tmp_path / "facts", "--model", tiny, "--json")
    result = json.loads(done.stdout)
    assert (done.exit_code, result["ok"]) == (3, False)
    assert result["unchecked"] == {"text withheld": 56}


def test_a_challenge_bounds_the_whole_run_and_counts_what_it_cannot_check_against_it(honest, tiny, tmp_path):
    honest.publish(tmp_path / "drawn", withhold_text=True, challenge="plum", sample=30, checkpoints=True)
    result = nibble.open(tmp_path / "drawn").replay(tiny)
    # The steps 1, 3 and 5 were sampled by the base model or by a checkpoint. The draw differs from run to run, and
    # if it holds all 8 rollouts of such a step, that update is redone, and the next step can be checked too.
    shown = column(tmp_path / "drawn", "select count(completion) from rollouts group by step order by step")
    at_hand = sum(odd + (even if odd == 8 else 0) for odd, even in zip(shown[::2], shown[1::2], strict=True))
    assert (result.ok, result.checked) == (True, at_hand)
    found = result.estimate
    assert (found.rollouts, found.drawn, found.unchecked, found.low) == (48, 30, 30 - at_hand, 0)
    assert (30 - at_hand) / 30 < found.high < 1


@pytest.mark.slow
def test_a_challenge_estimates_the_share_of_lies_without_the_text_that_the_signer_added(lab, tiny, tmp_path):
    for rollout in lab.find("rollout")[:24]:
        rollout["completion"] = "no"
    true = [rollout["id"] for rollout in lab.find("rollout")[24:]]
    lab.sign().publish(tmp_path / "drawn", withhold_text=True, challenge="plum", sample=30, keep=true)
    found = nibble.open(tmp_path / "drawn").replay(tiny).estimate
    assert found.drawn == 30
    assert found.disagree == column(tmp_path / "drawn", "select count(*) from rollouts where completion = 'no'")[0]
    assert 0 < found.low < found.disagree / 30
