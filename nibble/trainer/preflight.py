"""Checks a job before launch, by trying the user's code in a grader process and by tokenising the prompts."""

import contextlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from nibble.core.errors import ConfigError, NibbleError
from nibble.env.chat.tokenizer import Prompt, Tokenizer, encode_dataset
from nibble.env.workers.graders import Calibration, Graders
from nibble.env.workers.preflight import Findings, check_services, try_game, try_reward
from nibble.trainer.job import Job


@dataclass
class Inputs:
    """The tokenizer, the tokenised prompts and the other results of the checks before launch."""

    tokenizer: Tokenizer
    calibration: Calibration | None = None  # None for a server, which has no graders
    prompts: list[Prompt] = field(default_factory=list)
    held_out: list[Prompt] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    longest_prompt: int = 0  # the most tokens that an engine is asked to go on from
    largest: tuple[int, int] = (1, 1)  # the tokens of the prompt and of the answer in the longest rollout to train on


def try_user_code(job: Job, meanwhile: Callable[[], None] = lambda: None) -> Findings:
    """Tries each reward and game in a grader process, and returns the problems and warnings that it found.

    `meanwhile` is called on this thread during the trial. No thread or process is left behind.
    """
    graders = Graders(job.code, job.grader_limits, Path(os.devnull))
    with contextlib.closing(graders), ThreadPoolExecutor(1) as thread:
        findings = thread.submit(_try_environments, job, graders)
        meanwhile()
        return findings.result()


def check_inputs(job: Job, findings: Findings) -> Inputs:
    """Loads the tokenizer, and returns it with the job's tokenised prompts and any warnings.

    Raises `ConfigError` with every problem, including those that `try_user_code` gave in `findings`.
    """
    problems: list[str] = []
    try:
        inputs = Inputs(Tokenizer(job.model.source, job.model.revision), findings.calibration)
    except NibbleError as error:
        problems.append(f"model: {error}")
    else:
        _encode(job, inputs, problems)
    if problems or findings.problems:
        raise ConfigError(problems + findings.problems)
    inputs.warnings += findings.warnings
    trained = set(map(_normalised, inputs.prompts))
    if seen := [p for p in inputs.held_out if _normalised(p) in trained and not job.environments[p.env].has_game]:
        inputs.warnings.append(
            f"eval.dataset: {len(seen)} of {len(inputs.held_out)} prompts are also in the training set "
            f"(the first is {seen[0].row.place}), so accuracy on them is not held out"
        )
    return inputs


def _normalised(prompt: Prompt) -> str:
    """Returns a prompt's words, without regard to case or spacing."""
    return " ".join(word for message in prompt.row.messages for word in str(message.get("content")).casefold().split())


def _encode(job: Job, inputs: Inputs, problems: list[str]) -> None:
    """Fills `inputs` with every environment's prompts, and adds to `problems` why any cannot be used."""
    sampling, turns = job.settings.sampling, job.settings.turns
    for name, spec in job.environments.items():
        prefix, suffix = ("", "") if name is None else (f"envs.{name}.", f".{name}")
        if spec.has_turns and inputs.tokenizer.chat is None:
            key = "tools" if spec.tools else "env"
            problems.append(f"{prefix}{key}: turns need a chat template, and the model has none; use a chat model")
            continue
        limit = min(sampling.max_prompt_tokens, turns.max_tokens - 1) if spec.has_turns else sampling.max_prompt_tokens
        for label, dataset, kept in (
            (f"{prefix}dataset", spec.dataset, inputs.prompts),
            (f"eval.dataset{suffix}", spec.held_out, inputs.held_out),
        ):
            if dataset is None:
                continue
            try:
                prompts, warning = encode_dataset(inputs.tokenizer, name, dataset, spec.tools, limit)
            except NibbleError as error:
                problems.append(f"{label}: {error}")
                continue
            kept += prompts
            inputs.warnings += [f"{label}: {warning}"] if warning else []
            longest = max((len(prompt.tokens) for prompt in prompts), default=0)
            inputs.longest_prompt = max(inputs.longest_prompt, turns.max_tokens * spec.has_turns, longest)
            if prompts and kept is inputs.prompts:
                answer = turns.max_tokens - longest if spec.has_turns else sampling.max_new_tokens
                inputs.largest = max(inputs.largest, (longest, answer), key=sum)


def _try_environments(job: Job, graders: Graders) -> Findings:
    findings = Findings()

    def add(label: str, more: Findings) -> None:
        findings.problems += [f"{label}: {problem}" for problem in more.problems]
        findings.warnings += [f"{label}: {warning}" for warning in more.warnings]

    add("reward" if None in job.environments else "envs", graders.wait(check_services(graders)))
    for name, spec in job.environments.items() if not findings.problems else ():
        prefix, rows = "" if name is None else f"envs.{name}.", spec.dataset.rows
        if spec.has_game:
            add(f"{prefix}env", graders.wait(try_game(graders, name, rows[0])))
        if spec.has_reward:
            add(f"{prefix}reward", graders.wait(try_reward(graders, name, rows, spec.grouped)))
    findings.calibration = graders.calibration()
    return findings
