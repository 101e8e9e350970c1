"""Checks a job before launch, by trying the user's code in a grader process and by tokenising the prompts."""

import contextlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from nibble.config.upgrades import began_in_an_earlier_release
from nibble.core.errors import ConfigError, NibbleError
from nibble.core.logs import log
from nibble.env.chat.prompts import Prompt, Prompts
from nibble.env.chat.tokenizer import Tokenizer
from nibble.env.workers.graders import Calibration, Graders
from nibble.env.workers.preflight import Findings, check_services, try_game, try_reward
from nibble.trainer.job import Job
from nibble.trainer.overlap import count_in_training
from nibble.trainer.preview import preview
from nibble.trainer.tokenizer import load_tokenizer


@dataclass
class Inputs:
    """The tokenizer, the tokenised prompts and the other results of the checks before launch."""

    tokenizer: Tokenizer
    calibration: Calibration | None = None  # None for a server, which has no graders
    prompts: dict[str | None, Prompts] = field(default_factory=dict)  # by environment
    held_out: list[Prompt] = field(default_factory=list)
    in_training: int | None = None  # how many of the `held_out` prompts are trained on too; None if unknown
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
    """Loads the tokenizer, shows the user a prompt as the model will see it, and returns the prompts and any warnings.

    Raises `ConfigError` with every problem, including those that `try_user_code` gave in `findings`.
    """
    problems: list[str] = []
    try:
        inputs = Inputs(load_tokenizer(job.model, job.settings), findings.calibration)
    except ConfigError as error:
        problems += error.problems
    except NibbleError as error:
        problems.append(f"model: {error}")
    else:
        _encode(job, inputs, problems)
    if problems or findings.problems:
        raise ConfigError(problems + findings.problems)
    inputs.warnings += findings.warnings
    for name, spec in job.environments.items():
        label = "dataset" if name is None else f"envs.{name}.dataset"
        log.info(preview(label, spec.dataset, inputs.prompts[name], inputs.tokenizer, spec.reward_columns))
    inputs.in_training = count_in_training(job, inputs.held_out, inputs.warnings)
    return inputs


def _encode(job: Job, inputs: Inputs, problems: list[str]) -> None:
    """Fills `inputs` with every environment's prompts, and adds to `problems` why any cannot be used."""
    sampling, turns = job.settings.sampling, job.settings.turns
    # The first release left out every long prompt before it shuffled, and a resume must draw in the same order.
    exact = job.resume and began_in_an_earlier_release(job.out)
    for name, spec in job.environments.items():
        prefix, suffix = ("", "") if name is None else (f"envs.{name}.", f".{name}")
        if spec.has_turns and (problem := _cannot_take_turns(inputs.tokenizer, bool(spec.tools))):
            problems.append(f"{prefix}{'tools' if spec.tools else 'env'}: {problem}")
            continue
        limit = min(sampling.max_prompt_tokens, turns.max_tokens - 1) if spec.has_turns else sampling.max_prompt_tokens
        for label, dataset, trains in (
            (f"{prefix}dataset", spec.dataset, True),
            (f"eval.dataset{suffix}", spec.held_out, False),
        ):
            if dataset is None:
                continue
            try:
                prompts = Prompts(inputs.tokenizer, name, dataset, spec.tools, limit, exact=exact or not trains)
                inputs.held_out += () if trains else prompts
            except NibbleError as error:
                problems.append(f"{label}: {error}")
                continue
            inputs.warnings += [f"{label}: {prompts.warning}"] if prompts.warning else []
            inputs.longest_prompt = max(inputs.longest_prompt, turns.max_tokens * spec.has_turns, prompts.longest)
            if trains:
                inputs.prompts[name], longest = prompts, prompts.longest_seen
                answer = turns.max_tokens - longest if spec.has_turns else sampling.max_new_tokens
                inputs.largest = max(inputs.largest, (longest, answer), key=sum)


def _cannot_take_turns(tokenizer: Tokenizer, has_tools: bool) -> str | None:
    """Returns why the model's chat template cannot show it a tool's or a game's reply, or None if it can."""
    if tokenizer.chat is None:
        return "turns need a chat template, and the model has none; use a chat model, or give chat.template"
    try:
        tokenizer.chat.render_reply([{"role": "tool" if has_tools else "user", "content": "."}])
    except Exception as error:  # noqa: BLE001 - a chat template is a program, and may raise anything
        return f"the chat template cannot render a second turn ({error}); give another as chat.template"
    return None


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
