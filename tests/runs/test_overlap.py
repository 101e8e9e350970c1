"""The count of evaluation prompts that are in the training set. test_recovery.py follows it through resumes."""

import pytest

from nibble.api.prepare import prepare
from nibble.trainer.preflight import check_inputs, try_user_code


def layouts(question, system):
    """Returns each way in which a dataset's row can ask this question."""
    asked = {"role": "user", "content": question}
    return [
        {"prompt": question, "system": None},
        {"prompt": question, "system": system},
        {"prompt": [asked], "system": None},
        {"prompt": [{"role": "system", "content": system}, asked], "system": None},
        {"prompt": [{"role": "developer", "content": system}, asked], "system": None},
        {"prompt": [*({"role": role, "content": system} for role in ("system", "developer")), asked], "system": None},
    ]


def count(arguments):
    job = prepare(arguments)
    return check_inputs(job, try_user_code(job)).in_training


@pytest.mark.parametrize("trained", layouts("What is 2+2?", "Be brief."))
def test_a_prompt_is_found_whatever_its_layout_and_system_message(arguments, trained):
    held_out = layouts(" what is  2+2?", "Think first.") + layouts("What is 3+3?", "Be brief.")
    assert count(arguments | {"dataset": [trained], "eval": {"dataset": held_out}}) == 6


def test_a_system_message_that_is_the_whole_prompt_is_compared(arguments):
    first, second = ({"prompt": [{"role": "system", "content": text}]} for text in ("Count.", "Rhyme."))
    assert count(arguments | {"dataset": [first], "eval": {"dataset": [first, second]}}) == 1


def test_the_rows_of_a_game_are_not_compared_with_another_environments_prompts(arguments):
    class Game:
        def reset(self, prompt):
            return prompt

        def step(self, answer):
            return "", len(answer), True

    plain = {"dataset": ["a?"], "reward": arguments.pop("reward")}
    del arguments["dataset"]
    envs = {"game": {"dataset": ["b?"], "env": Game}, "plain": plain}
    assert count(arguments | {"envs": envs, "eval": {"dataset": {"plain": ["a?", "b?"]}}}) == 1
