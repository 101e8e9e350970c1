import functools
import json

import pandas as pd
import pytest

from nibble.env.datasets import load_dataset
from nibble.env.files import DatasetError
from nibble.env.rewards import RewardError, load_reward

ROWS = [
    {"Problem": "1+1?\u2028é", "solution": "add them", "ANSWER": "2"},
    {"Problem": "20+5?", "ANSWER": "025"},
]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


def test_usual_names_are_found_in_any_letter_case():
    assert [(row.prompt, row.reference) for row in load_dataset(ROWS).rows] == [
        ("1+1?\u2028é", "2"),
        ("20+5?", "025"),
    ]


def test_a_row_may_be_a_string_or_chat_messages():
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    text, messages = load_dataset(["Hi", {"prompt": chat}]).rows
    assert (text.messages, text.reference, messages.messages) == (chat[1:], None, chat)


def test_a_dataframe_gives_its_rows():
    rows = [{"question": "a", "answer": 1}]
    assert load_dataset(pd.DataFrame(rows)).digest == load_dataset(rows).digest


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(LINES).encode(),
        ("\r\n\r\n".join(LINES) + "\r\n").encode("utf-8-sig"),
        "\r".join(LINES).encode("utf-16"),
        json.dumps(ROWS, indent=2, sort_keys=True).encode(),
    ],
    ids=["plain", "windows", "utf-16", "array"],
)
def test_a_file_has_the_digest_of_its_rows_however_it_was_saved(content, tmp_path):
    (tmp_path / "rows.jsonl").write_bytes(content)
    assert (
        load_dataset(tmp_path / "rows.jsonl").digest
        == load_dataset(ROWS).digest
        != load_dataset(ROWS[:1]).digest
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"prompt": "a"}\n\n{"prompt": "b",}\n', "line 3 of rows.jsonl is not JSON"),
        (b'{"prompt": "a"}\n{"prompt": "caf\xe9"}', "line 2 of rows.jsonl is not UTF-8"),
        (b'{"body": "a", "id": 1}', r"line 1 of rows.jsonl has no prompt \(columns found: 'body', 'id'\)"),
        (b'{"prompt": "a"}\n{"prompt": " "}', "line 2 of rows.jsonl has an empty prompt"),
        (b'{"prompt": null}', "line 1 of rows.jsonl has the prompt None"),
        (b'{"prompt": ["a"]}', "list of messages with 'role'"),
        (b"7", "line 1 of rows.jsonl is a int"),
        (b"\n", "has no rows"),
    ],
)
def test_a_bad_row_is_named_by_its_line(content, message, tmp_path):
    (tmp_path / "rows.jsonl").write_bytes(content)
    with pytest.raises(DatasetError, match=message):
        load_dataset(tmp_path / "rows.jsonl")


def test_a_misspelled_file_gets_a_suggestion(tmp_path):
    (tmp_path / "train.jsonl").touch()
    with pytest.raises(DatasetError, match=r"did you mean .*train\.jsonl"):
        load_dataset(str(tmp_path / "trian.jsonl"))


@pytest.mark.parametrize("empty", ["", " ", None, float("nan")])
def test_an_empty_reference_is_refused_with_its_place_when_the_reward_needs_one(empty):
    rows = load_dataset([{"prompt": "a", "answer": 0}, {"prompt": "b", "answer": empty}]).rows
    assert load_reward("math").unmet(rows).startswith("row 2 has no reference")
    assert load_reward(lambda answer: 1).unmet(rows) is None


def test_a_parameter_that_no_column_fills_is_refused():
    assert "did you mean 'reference'?" in load_reward(lambda answer, refrence: 1).unmet(
        load_dataset(ROWS).rows
    )


def test_keyword_arguments_get_every_column_but_not_what_a_partial_has_fixed():
    (row,) = load_dataset([{"question": "q", "answer": "r", "level": 3}]).rows
    reward = load_reward(
        functools.partial(lambda answer, level, **rest: (answer, level, sorted(rest)), level=9)
    )
    assert reward("said", row) == ("said", 9, ["messages", "prompt", "question", "reference", "row"])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("maths", "write math or path.py:function"),
        ("absent.py:f", "no file"),
        ("grading.py:g", r"has no 'g' \(functions found: f\)"),
        ("broken.py:f", "raised ZeroDivisionError"),
        (lambda: 1, "no parameter for the answer"),
        (0.5, "is not a function"),
    ],
)
def test_a_reward_that_cannot_be_used_says_why(source, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "grading.py").write_text("def f(answer):\n    return 1\n")
    (tmp_path / "broken.py").write_text("1 / 0\n")
    with pytest.raises(RewardError, match=message):
        load_reward(source)
