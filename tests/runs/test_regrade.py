import json

from typer.testing import CliRunner

import nibble
from nibble.cli import app
from nibble.env.rewards.loading import load_named

CODE = """
def exact(answer, reference):
    return float(answer == reference)

def lenient(answer, reference):
    return 1 / (answer != "boom") * (reference in answer)

def needy(answer, difficulty):
    return 0
"""


def regrade(run, reward, *words):
    return CliRunner().invoke(app, ["regrade", str(run), "--reward", reward, *words])


def test_it_lists_the_scores_that_differ_and_says_whether_the_reward_is_the_runs(tmp_path):
    (code := tmp_path / "grading_rules.py").write_text(CODE)
    exact, out = load_named(f"{code}:exact"), tmp_path / "run"
    with nibble.record(out, reward=exact, tools=[len], monitor=False) as rec:
        for answer in ("4", "it is 4", "boom"):
            rec.log(step=1, prompt="2+2", completion=answer, reference="4", reward=exact(answer, "4"))
        turns = [{"role": "assistant", "content": "hm"}, {"role": "assistant", "content": "4"}]
        rec.log(step=2, prompt="2+2", completion=turns, reference="4", reward=1.0)
        rec.log(step=2, prompt="2+2", completion="4", reference="4", outcome="timeout", fault="model")
    before = nibble.open(out).verify().root

    same = regrade(out, f"{code}:exact")
    assert (same.exit_code, "matches the run's" in same.output, "Of 4 answers, 0" in same.output) == (0, True, True)
    other = regrade(out, f"{code}:lenient", "--json")
    found = json.loads(other.output)
    assert (other.exit_code, found["same_reward"]) == (3, False)
    assert [(each["answer"], each["now"], each["error"]) for each in found["differences"]] == [
        ("it is 4", 1.0, None),
        ("boom", None, "ZeroDivisionError: division by zero"),
    ]
    assert "no column 'difficulty'" in regrade(out, f"{code}:needy").output
    nibble.open(out).publish(tmp_path / "quiet", withhold_text=True)
    assert "withheld" in regrade(tmp_path / "quiet", f"{code}:exact").output
    assert nibble.open(out).verify().root == before
