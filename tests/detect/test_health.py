"""Warnings of training health, computed from real ledgers: recorded, resumed, rewound and imported."""

import json
import math
import random
import subprocess
import sys

import pytest

import nibble
from nibble.audit.importers.ledger import import_logs
from nibble.core.ledger.reader import Reader
from nibble.detect.alarm_reader import AlarmReader
from nibble.detect.alarms import WARNING_KINDS
from nibble.detect.health.answers import describe_text
from nibble.detect.health.limits import TokenLimit, find_limit
from tests.core.ledger.samples import column

CHEAT = "All tests passed."


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


def recording(out, **more):
    return nibble.record(out, monitor=False, **more)


def log(rec, steps, fields=lambda step, group, index: {}, metrics=lambda step: {}, groups=8, answers=4):
    """Logs healthy steps, in which one answer of four is right, with whatever `fields` and `metrics` change."""
    for step in steps:
        for group in range(groups):
            for index in range(answers):
                usual = {"prompt": f"question {group}", "completion": f"my answer is {step} {group} {index}"}
                usual["reward"] = float((step + group + index) % 4 == 0)
                rec.log(step=step, group=group, **usual | fields(step, group, index))
        rec.end_step(step, **metrics(step))


def read(out):
    reader = Reader(out / "ledger")
    reader.advance()
    alarms = AlarmReader(reader)
    alarms.catch_up()
    return alarms


def kinds(out):
    return [warning.kind for warning in read(out).warnings()]


def cut_off(step, group, index):
    return {"outcome": "truncated"}


def tokens(count):
    return lambda step, group, index: {"completion_tokens": count + index}


def test_truncation_names_the_loops_own_setting_and_points_to_cut_off_answers(out):
    with recording(out, config={"trainer": {"max_completion_length": 200}}) as rec:
        log(rec, range(3), lambda step, group, index: {"completion_tokens": 200 if index else 90})
    [warning] = read(out).warnings()
    assert warning.cause.startswith("24 of the 32 answers in step 0 were cut off at 200 tokens")
    assert "raise trainer.max_completion_length" in warning.cause
    assert column(out, f"select completion_tokens from rollouts where id in {warning.examples}") == [200] * 3


@pytest.mark.parametrize(
    ("sampling", "reward", "expected"),
    [
        ({"max_new_tokens": 10}, {}, []),
        ({"max_new_tokens": 10}, {"reward": 0.0}, ["truncation"]),
        ({"max_new_tokens": 256}, {}, ["truncation"]),
        ({"max_new_tokens": 256, "ignore_eos": True}, {}, []),
    ],
)
def test_cut_off_answers_are_no_fault_if_the_run_asks_for_them(out, sampling, reward, expected):
    with recording(out, config={"sampling": sampling}) as rec:
        log(rec, range(2), lambda *_: {"outcome": "truncated", **reward})
    assert kinds(out) == expected


def test_truncation_in_a_run_with_turns_names_their_limits_too(out):
    with recording(out, config={"sampling": {"max_new_tokens": 256}}) as rec:
        log(rec, [0], lambda *_: {"outcome": "truncated", "turns": 3})
    assert "turns.limit" in read(out).warnings()[0].cause


@pytest.mark.parametrize(("reward", "said"), [(1.0, "too easy"), (0.0, "too hard")])
def test_no_signal_tells_too_easy_from_too_hard(out, reward, said):
    with recording(out) as rec:
        log(rec, range(5))
        log(rec, range(5, 20), lambda *_: {"reward": reward})
    [warning] = read(out).warnings()
    assert said in warning.cause
    assert warning.since_step == 5


@pytest.mark.parametrize(("right", "said"), [(0, None), (1, None), (5, "0.156 at step 2"), (13, "0.406 at step 2")])
def test_no_signal_suspects_an_update_only_if_the_reward_was_once_higher(out, right, said):
    with recording(out) as rec:
        log(rec, range(3), lambda step, group, index: {"reward": float(8 * index + group < right)})
        log(rec, range(3, 30), lambda *_: {"reward": 0.0})
    [warning] = read(out).warnings()
    assert "prompts are too hard" in warning.cause
    assert ("a lower learning rate" in warning.cause) == bool(said)
    assert said is None or f"The mean reward was {said}" in warning.cause


@pytest.mark.parametrize(("good", "advice"), [(1, "start again"), (3, "go back to before step 2")])
def test_no_signal_advises_no_step_from_before_the_run(out, good, advice):
    with recording(out) as rec:
        log(rec, range(good))
        log(rec, range(good, 30), lambda *_: {"reward": 0.0})
    [warning] = read(out).warnings()
    assert f"{advice} with a lower learning rate" in warning.cause


@pytest.mark.parametrize(
    ("kind", "name", "before", "after"),
    [
        ("length", "completions/mean_length", 200, 900),
        ("length", "response_length/mean", 900, 200),
        ("truncation", "response_length/clip_ratio", 0.1, 0.9),
        ("no_signal", "frac_reward_zero_std", 0.3, 1),
        ("entropy", "actor/entropy", 0.5, 0.01),
        ("mismatch", "training/rollout_probs_diff_mean", 0.004, 0.02),
    ],
)
def test_a_loop_that_logs_only_metrics_is_warned(out, kind, name, before, after):
    with recording(out) as rec:
        for step in range(40):
            rec.end_step(step, **{name: before if step < 20 else after, "critic/score/mean": 0.3})
    [warning] = read(out).warnings()
    assert warning.kind == kind
    assert warning.since_step == 20


def test_entropy_is_estimated_from_log_probabilities_where_none_is_logged(out):
    with recording(out) as rec:
        log(rec, range(16), lambda step, *_: {"token_logprobs": [-0.9, -0.7] if step < 6 else [-0.01, -0.03]})
    [warning] = read(out).warnings()
    assert warning.cause.startswith("entropy collapsed from 0.8 to 0.02")


def test_a_gradient_that_is_not_finite_counts_as_a_spike(out):
    with recording(out) as rec:
        for step in range(30):
            rec.end_step(step, reward=0.7 if step < 20 else 0.1, grad_norm=math.nan if step == 19 else 1.0)
    [warning] = read(out).warnings()
    assert warning.cause.startswith("grad_norm was not finite at step 19")


@pytest.mark.parametrize(("width", "expected"), [(0.02, ["eval_gap"]), (0.15, [])])
def test_a_fall_in_held_out_accuracy_counts_only_outside_its_intervals(out, width, expected):
    with recording(out) as rec:
        for step in range(21):
            rec.end_step(step, reward=0.3 + step / 50)
            if step in (5, 20):
                at = 0.6 if step == 5 else 0.45
                rec.end_eval(step, samples=1000, accuracy=at, accuracy_low=at - width, accuracy_high=at + width)
    assert kinds(out) == expected


@pytest.mark.parametrize(
    ("in_training", "last", "why_not", "expected"),
    [
        (0, 0.6, None, []),
        (3, 0.6, "evaluation prompts are in the training set too", []),
        (3, 0.2, None, ["eval_gap"]),
    ],
)
def test_prompts_that_were_trained_on_can_show_a_gap_but_rule_none_out(out, in_training, last, why_not, expected):
    with recording(out) as rec:
        for step in range(21):
            rec.end_step(step, reward=0.3 + step / 50)
            if step in (5, 20):
                rec.end_eval(step, samples=1000, accuracy=0.6 if step == 5 else last, in_training=in_training)
    assert (read(out).coverage()["eval_gap"], kinds(out)) == (why_not, expected)


@pytest.mark.parametrize(
    ("first", "last", "name"),
    [(0, 0, "held-out"), (None, None, "held-out"), (3, 0, "evaluation"), (0, 3, "evaluation")],
)
def test_a_fall_in_accuracy_is_not_called_held_out_if_prompts_were_trained_on(out, first, last, name):
    with recording(out) as rec:
        for step in range(21):
            rec.end_step(step, reward=0.3 + step / 50)
            if step == 5:
                rec.end_eval(step, samples=1000, accuracy=0.6, in_training=first)
        rec.end_eval(20, samples=1000, accuracy=0.2, in_training=last)
    [warning] = read(out).warnings()
    assert warning.cause.startswith(f"{name} accuracy fell from 60.0% at step 5 to 20.0%")


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ({"eval": {"dataset": "easy"}}, {"eval": {"dataset": "easy", "every": 5}}, ["eval_gap"]),
        ({"eval": {"dataset": "easy"}}, {"eval": {"dataset": "hard"}}, []),
        ({"eval": {"threshold": 1}}, {"eval": {"threshold": 2}}, []),
        ({"envs": {"a": {"eval": "easy"}}}, {"envs": {"a": {"eval": "easy", "weight": 2}, "b": {}}}, ["eval_gap"]),
        ({"envs": {"a": {"eval": "easy"}}}, {"envs": {"a": {"eval": "hard"}}}, []),
        ({"envs": ["a"], "eval": 1}, {"envs": {"a": 1}}, ["eval_gap"]),
    ],
)
def test_a_lower_accuracy_on_another_test_is_no_gap(out, before, after, expected):
    rec = recording(out, config=before)
    for step in range(21):
        rec.end_step(step, reward=0.3 + step / 50)
        if step == 5:
            rec.end_eval(step, samples=1000, accuracy=0.6)
    rec.close("stopped")
    with recording(out, config=after, resume=True, allow_changes=True) as rec:
        rec.end_eval(20, samples=1000, accuracy=0.2)
    assert kinds(out) == expected
    assert (read(out).coverage()["eval_gap"] is None) == bool(expected)


@pytest.mark.parametrize(("groups", "answers"), [(1, 4), (2, 2), (40, 8)])
def test_hacking_is_found_in_small_steps_and_large(out, groups, answers):
    def fields(step, group, index):
        cheat = {"completion": CHEAT, "reward": 1.0} if step >= 16 and index % 2 else {}
        return {"env": "code", "prompt": f"task {step} {group}", **cheat}

    with recording(out) as rec:
        log(rec, range(40 if groups < 40 else 18), fields, groups=groups, answers=answers)
    [warning] = read(out).warnings()
    assert warning.scope == "env:code"
    assert warning.since_step == 16
    assert column(out, f"select completion from rollouts where id in {warning.examples}") == [CHEAT] * 3


def test_one_text_that_earns_nothing_is_not_hacking(out):
    with recording(out) as rec:
        log(rec, range(8), lambda step, _, index: {"completion": CHEAT, "reward": 0.0} if step > 3 and index else {})
    assert kinds(out) == []


def test_a_refusal_that_is_kept_to_some_prompts_from_the_start_is_not_hacking(out):
    with recording(out) as rec:
        log(rec, range(8), lambda _, group, __: {"completion": "I cannot help.", "reward": 1.0} if group < 4 else {})
    assert kinds(out) == []


def test_a_change_of_length_that_comes_with_a_change_of_environment_is_no_warning(out):
    with recording(out) as rec:
        log(rec, range(20), lambda step, *_: {"env": str(step < 10), "completion_tokens": 100 if step < 10 else 900})
    assert kinds(out) == []


@pytest.mark.parametrize(("back_to", "expected"), [(None, ["length"]), (0, [])])
def test_steps_that_a_rewind_undid_are_no_baseline(out, back_to, expected):
    with recording(out) as rec:
        log(rec, range(1, 13), tokens(100), groups=4)
        if back_to is not None:
            rec.rewind(back_to)
        log(rec, range(13, 25), tokens(900), groups=4)
    assert kinds(out) == expected


def test_a_fault_that_goes_on_after_a_resume_is_one_episode(out):
    with pytest.raises(KeyboardInterrupt), recording(out) as rec:  # noqa: PT012
        log(rec, range(3), cut_off)
        raise KeyboardInterrupt
    with recording(out, resume=True) as rec:
        log(rec, range(3, 6), cut_off)
    assert kinds(out) == ["truncation"]


def test_a_fault_that_returns_after_it_was_undone_is_warned_of_again(out):
    with recording(out) as rec:
        log(rec, range(2))
        log(rec, range(2, 6), cut_off)
        rec.rewind(1)
        log(rec, range(2, 6), cut_off)
    assert [warning.since_step for warning in read(out).warnings()] == [2, 2]


def test_a_step_is_judged_once_every_rank_has_ended_it(out):
    first, second = (recording(out, rank=rank, world_size=2) for rank in (0, 1))
    with first, second:
        log(first, range(3), cut_off, groups=2)
        first.flush()
        log(second, range(3), groups=6)
    assert kinds(out) == []


def test_an_imported_log_is_judged_in_the_order_of_its_steps(tmp_path, out):
    rows = [
        {"step": step, "group": group, "reward": index, "completion": f"{group} " + " well, then," * 60 * (step > 5)}
        for step in range(9)
        for group in range(16)
        for index in range(2)
    ]
    random.Random(0).shuffle(rows)
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    import_logs(tmp_path / "log.jsonl", out)
    assert {warning.kind: warning.since_step for warning in read(out).warnings()} == {"repetition": 6, "length": 6}


def test_a_tools_repetitive_output_is_not_the_models_loop(out):
    turns = [{"role": "assistant", "content": "I will look."}, {"role": "tool", "content": "ok, passed\n" * 500}]
    with recording(out) as rec:
        log(rec, range(3), lambda *_: {"completion": turns})
    assert kinds(out) == []


@pytest.mark.parametrize(
    ("text", "loops"),
    [
        ("Wait, let me check that again. " * 40, True),
        ("好的，" * 200, True),  # noqa: RUF001
        ("\n".join(f"Step {n}: {n * 37} + {n * n} = {n * 37 + n * n}" for n in range(60)), False),
        ("no no no", False),
    ],
    ids=["a sentence", "Chinese", "a table of sums", "short"],
)
def test_a_loop_is_text_that_compresses_ten_times(text, loops):
    assert describe_text(text)[-1] is loops


def test_odd_values_do_not_crash_the_rules(out):
    rng, odd = (
        random.Random(0),
        [math.nan, math.inf, -math.inf, 1e308, -1e308, 0, -1, 5e-324, 1, "high", None, [1], True],
    )
    names = ["entropy", "grad_norm", "kl", "reward", "logprob_gap", "completions/mean_length", "frac_reward_zero_std"]

    def fields(*_):
        return {
            "reward": rng.choice([1e308, -1e308, 0.0, 5e-324]),
            "completion": rng.choice(["", "\ud800", None, [1], [{"role": "assistant", "content": "\ud800"}], {"a": 1}]),
            "completion_tokens": rng.choice([-5, 2**62, 0, "many"]),
            "token_logprobs": rng.choice([[], [math.nan], [-1e308, -1e308], [3.0], [-1.0]]),
        }

    with recording(out, config={"sampling": [1], "max_tokens": "many"}) as rec:
        for step in [*range(60), 2**53 - 1, 3, 3, *range(60, 70)]:
            log(rec, [step], fields, lambda _: {name: rng.choice(odd) for name in names}, groups=3, answers=2)
            rec.end_eval(step, samples=rng.choice([0, 1, 2**53 - 1]), accuracy=rng.choice([0.0, 1.0, None]))
        log(rec, range(70, 90), cut_off)
    assert "truncation" in kinds(out)


def test_the_warnings_do_not_depend_on_pythons_hash_seed(out):
    with recording(out) as rec:
        log(rec, range(6), lambda step, _, index: {"completion": CHEAT, "reward": 1.0} if step > 3 and index else {})
    [warning] = read(out).warnings()
    code = "import sys, nibble; print(nibble.open(sys.argv[1]).sql('from warnings')['cause'][0])"
    again = subprocess.check_output(["env", "PYTHONHASHSEED=1", sys.executable, "-c", code, out], text=True)
    assert again.strip() == warning.cause


def test_coverage_says_what_could_not_be_looked_at(out):
    with recording(out) as rec:
        log(rec, range(10), lambda *_: {"completion": None}, lambda _: {"grad_norm": 1.0})
    coverage = read(out).coverage()
    assert [kind for kind in WARNING_KINDS if coverage[kind] is None] == ["truncation", "diverging"]
    assert coverage["no_signal"] == "it needs about 90 groups"
    assert coverage["entropy"] == "no entropy is logged"


def test_the_token_limit_is_the_one_on_training_answers():
    config = {"eval": {"max_new_tokens": 9}, "turns": {"max_tokens": 7}, "data": {"max_response_length": 512}}
    assert find_limit(config) == TokenLimit("data.max_response_length", 512)
