"""The last checks before launch, which need the tokenizer or a worker process, and the prompts that pass them."""

import contextlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from nibble.api.prepare import Job
from nibble.core.errors import ConfigError, NibbleError
from nibble.env.chat.tokenizer import Prompt, Tokenizer, encode_dataset
from nibble.env.workers.graders import Graders
from nibble.env.workers.preflight import Findings, check_services, try_game, try_reward


@dataclass
class Inputs:
    tokenizer: Tokenizer
    trial: Graders  # closed, with what it found out
    prompts: list[Prompt] = field(default_factory=list)
    held_out: list[Prompt] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    longest: int = 0  # the most tokens that an engine is asked to go on from
    largest: tuple[int, int] = (1, 1)  # the tokens of the prompt and of the answer in the longest rollout to train on


def try_code(job: Job, meanwhile: Callable[[], None]) -> tuple[Graders, Findings]:
    """Leaves no thread or process behind."""
    trial = Graders(job.code, job.allowance, Path(os.devnull))
    with contextlib.closing(trial), ThreadPoolExecutor(1) as beside:
        found = beside.submit(_try_code, job, trial)
        meanwhile()
        return trial, found.result()


def check_inputs(job: Job, trial: Graders, found: Findings) -> Inputs:
    """Raises `ConfigError` with every problem."""
    problems: list[str] = []
    try:
        inputs = Inputs(Tokenizer(job.model), trial)
    except NibbleError as error:
        problems.append(f"model: {error}")
    else:
        _encode(job, inputs, problems)
    if problems or found.problems:
        raise ConfigError(problems + found.problems)
    inputs.warnings += found.warnings
    trained = {_plain(prompt) for prompt in inputs.prompts}
    if seen := [
        prompt for prompt in inputs.held_out if _plain(prompt) in trained and not job.sources[prompt.env].has_game
    ]:
        inputs.warnings.append(
            f"eval.dataset: {len(seen)} of {len(inputs.held_out)} prompts are also in the training set "
            f"(the first is {seen[0].row.place}), so accuracy on them is not held out"
        )
    return inputs


def _plain(prompt: Prompt) -> str:
    return " ".join(word for message in prompt.row.messages for word in str(message.get("content")).casefold().split())


def _encode(job: Job, inputs: Inputs, problems: list[str]) -> None:
    sampling, turns = job.settings.sampling, job.settings.turns
    for name, source in job.sources.items():
        prefix, suffix = ("", "") if name is None else (f"envs.{name}.", f".{name}")
        if source.has_turns and inputs.tokenizer.chat is None:
            key = "tools" if source.tools else "env"
            problems.append(f"{prefix}{key}: turns need a chat template, and the model has none; use a chat model")
            continue
        limit = (
            min(sampling.max_prompt_tokens, turns.max_tokens - 1) if source.has_turns else sampling.max_prompt_tokens
        )
        for label, dataset, kept in (
            (f"{prefix}dataset", source.dataset, inputs.prompts),
            (f"eval.dataset{suffix}", source.held_out, inputs.held_out),
        ):
            try:
                prompts, note = (
                    encode_dataset(inputs.tokenizer, name, dataset, source.tools, limit) if dataset else ([], None)
                )
            except NibbleError as error:
                problems.append(f"{label}: {error}")
                continue
            kept += prompts
            inputs.warnings += [f"{label}: {note}"] if note else []
            inputs.longest = max(inputs.longest, turns.max_tokens * source.has_turns, *(len(p.tokens) for p in prompts))
            if prompts and kept is inputs.prompts:
                prompt = max(len(p.tokens) for p in prompts)
                answer = turns.max_tokens - prompt if source.has_turns else sampling.max_new_tokens
                inputs.largest = max(inputs.largest, (prompt, answer), key=sum)


def _try_code(job: Job, trial: Graders) -> Findings:
    found = Findings()

    def add(label: str, more: Findings) -> None:
        found.problems += [f"{label}: {problem}" for problem in more.problems]
        found.warnings += [f"{label}: {warning}" for warning in more.warnings]

    add("reward" if None in job.sources else "envs", trial.wait(check_services(trial)))
    for name, source in job.sources.items() if not found.problems else ():
        prefix, rows = "" if name is None else f"envs.{name}.", source.dataset.rows
        if source.has_game:
            add(f"{prefix}env", trial.wait(try_game(trial, name, rows[0])))
        if source.has_reward:
            add(f"{prefix}reward", trial.wait(try_reward(trial, name, rows, source.grouped)))
    return found
