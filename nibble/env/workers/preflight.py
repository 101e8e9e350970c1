"""Runs the preflight: a trial of the user's reward, game, sandboxes and judges before any weights are loaded.

It finds problems, which stop the run, and warnings, which do not.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field

from nibble.core.endings import last_line
from nibble.env.datasets.rows import Row
from nibble.env.grades import Grade, Lost
from nibble.env.rewards.loading import RewardError
from nibble.env.workers.graders import Calibration, Graders
from nibble.env.workers.tasks import CheckServices, GameReset, GradingTask, ServiceCheck

_JUNK = "xq zzv blorp"
_ROWS = 3
_SLOW_SECONDS = 0.1
_SERVICE_SECONDS = 300.0
_FIRST_SECONDS = (15.0, 60.0)  # the least and the most for a first answer, which may have imports to make


@dataclass
class Findings:
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    calibration: Calibration | None = None


async def check_services(graders: Graders) -> Findings:
    """Loads the user's code in a worker and tries each sandbox and judge in it. Returns the problems and warnings.

    It also lowers the grading pool's concurrency to the lowest that any of them allows.
    """
    try:
        reply, _ = await graders.grading.run(CheckServices(), _SERVICE_SECONDS)
    except RewardError as error:
        return Findings([str(error)])
    if not isinstance(reply, ServiceCheck):
        return Findings([reply.cause if isinstance(reply, Lost) else last_line(reply.error)])
    graders.grading.concurrency = min(graders.grading.concurrency, reply.concurrency or graders.grading.concurrency)
    if reply.seconds >= graders.limits.grading_seconds:
        reply.warnings.append(
            f"a sandbox or judge may take {reply.seconds:g} s, but grading.timeout ends it after "
            f"{graders.limits.grading_seconds:g}; raise that, or lower its own timeout"
        )
    return Findings([], reply.warnings)


async def try_game(graders: Graders, env: str | None, row: Row) -> Findings:
    reply = await graders.play(GameReset(env, -1, row))
    await asyncio.wrap_future(graders.end_game(-1))
    if not isinstance(reply, Grade):
        return Findings()
    message = f"reset fails on {row.place}: {last_line(reply.error or '')}"
    return Findings([message]) if reply.setup else Findings([], [message])


async def try_reward(graders: Graders, env: str | None, rows: Sequence[Row], grouped: bool) -> Findings:
    seconds = min(max(graders.limits.grading_seconds, _FIRST_SECONDS[0]), _FIRST_SECONDS[1])
    times: list[tuple[float, GradingTask]] = []
    tried: list[dict[str, Grade]] = []
    for row in rows[:_ROWS]:
        answers = ({} if row.reference is None else {"reference": str(row.reference)}) | {"junk": _JUNK, "empty": ""}
        tried.append({})
        for names in [tuple(answers)] if grouped else [(name,) for name in answers]:
            task = GradingTask(env, row, tuple(answers[name] for name in names))
            try:
                reply, taken = await graders.grading.run(task, seconds)
            except RewardError as error:
                return Findings([str(error)])
            if isinstance(reply, Lost):
                return Findings([], [f"the reward gave no result when it was tried on {row.place}: {reply.cause}"])
            if broken := next((grade for grade in reply if grade.setup), None):
                return Findings([str(broken.error)])
            if all(grade.reward is not None for grade in reply) and taken < graders.limits.grading_seconds / 2:
                graders.known_good[env] = task
            times.append((taken, task))
            tried[-1] |= zip(names, reply, strict=True)
    slowest, task = max(times, key=lambda pair: pair[0])
    if slowest > _SLOW_SECONDS:  # the time that a second run saves is the cost of warming up
        saved = slowest - (await graders.grading.run(task, seconds))[1]
        graders.grading.warm_up = max(graders.grading.warm_up, 2 * saved)
    return Findings([], _reward_warnings(tried))


def _reward_warnings(tried: Sequence[dict[str, Grade]]) -> list[str]:
    every = [grade for grades in tried for grade in grades.values()]
    if all(grade.error for grade in every):
        return [f"the reward failed on every answer that it was tried on: {last_line(every[0].error or '')}"]
    warnings = []
    if all(grades["empty"].error for grades in tried):
        warnings.append(
            f"the reward fails on an empty answer ({last_line(tried[0]['empty'].error or '')}); such rollouts are "
            "left out and so escape their penalty, so return a low score for them"
        )
    pairs = [(g["junk"].reward, g["reference"].reward) for g in tried if "reference" in g]
    if pairs and all(junk is not None and right is not None and junk >= right for junk, right in pairs):
        junk, right = pairs[0]
        warnings.append(
            f"the reward pays junk as much as the reference ({junk:g} against {right:g}); check it, unless it wants "
            "the reference in a format of its own"
        )
    return warnings
