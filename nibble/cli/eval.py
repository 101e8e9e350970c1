"""`nibble eval` samples and grades with no training, and shows or compares evaluations."""

import os
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nibble.core.errors import ConfigError, NibbleError

if TYPE_CHECKING:
    from nibble.api.run import Run


def command(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="[FILE] [KEY=VALUE]... | RUN",
            help="Settings, as for `nibble train`; or a run, whose evaluation is shown without sampling.",
        ),
    ],
    against: Annotated[
        str | None, typer.Option(metavar="RUN", help="Compare with that run's evaluation, prompt by prompt.")
    ] = None,
    step: Annotated[int | None, typer.Option(min=0, help="Which of a run's evaluations. Default: the last.")] = None,
    against_step: Annotated[
        int | None, typer.Option(min=0, help="Which evaluation to compare with: of --against, or of the same run.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Have a model answer a dataset, and grade it into a signed run, with no training.

    It prints accuracy with its interval, pass@k, the share of groups that would tie, the share of answers that were
    cut off, and the best and worst answers.

    Example: nibble eval model=smollm2-135m reward=math dataset=sums.jsonl eval.samples=8 out=runs/before

    Example: nibble eval runs/after --against runs/before
    """
    from nibble.api.run import Run

    if len(words) == 2 and all(_names_a_run([word]) for word in words):
        raise ConfigError(f"to compare two runs, write `nibble eval {words[1]} --against {words[0]}`")
    if _reads_as_positional_settings(words):
        raise ConfigError(
            f"{words[0]}: {'there is no such run; ' * (len(words) == 1)}give one existing run to show its evaluation, "
            "or name each setting to make a new one, as in "
            "`nibble eval model=smollm2-135m reward=math dataset=sums.jsonl`"
        )
    other = None if against is None else Run(against)
    if _names_a_run(words):
        found = Run(words[0]).evaluation(step, against=other, against_step=against_step)
    else:
        if step is not None or (against_step is not None and other is None):
            raise ConfigError("a new evaluation has one step; leave out --step, and use --against-step with --against")
        if other:
            other.evaluation(against_step)  # so that a mistake in it costs no sampling
        run = _evaluate(words)
        if run.status != "finished":
            raise NibbleError(f"the evaluation in {run.path} was stopped, so it has no results; start a new one")
        try:
            found = run.evaluation(against=other, against_step=against_step)
        except NibbleError as error:
            raise NibbleError(f"{error}. The evaluation itself is done: see `nibble eval {run.path}`") from None
    print(found.to_json() if as_json else found)


def _reads_as_positional_settings(words: list[str]) -> bool:
    """Returns whether the words begin as `nibble.evaluate` does, with a model, where the command wants `model=`."""
    from nibble.storage.address import is_address

    first = words[0]
    is_there = is_address(first) or os.path.lexists(os.path.expanduser(first))  # noqa: PTH111 - Path's raises for ~nobody
    return _names_a_run([first]) and (len(words) > 1 or not is_there)


def _names_a_run(words: list[str]) -> bool:
    """Returns whether the words are one run, and not a settings file or overrides."""
    from nibble.storage.address import is_address

    word = words[0]
    if len(words) > 1 or word.lower().endswith((".toml", ".yaml", ".yml")):
        return False
    return "=" not in word or is_address(word) or (len(word) < 255 and Path(word).exists())


def _evaluate(words: list[str]) -> "Run":
    from nibble.api.prepare import require_training_stack

    require_training_stack()
    from nibble.api.evaluate import start
    from nibble.api.sigterm import SigtermStop
    from nibble.config.settings_file import read_arguments

    run = start(read_arguments(words))
    with SigtermStop(run) as sigterm:
        run.wait()
    if sigterm.stopped_the_run:
        raise typer.Exit(128 + signal.SIGTERM)
    return run
