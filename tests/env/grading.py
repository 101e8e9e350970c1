"""Grades answers in real worker processes."""

import asyncio
import contextlib

from nibble.env.datasets.loading import load_dataset
from nibble.env.environments import Environment
from nibble.env.rewards.loading import load_reward
from nibble.env.workers.graders import GraderLimits, Graders
from nibble.env.workers.pickling import pack
from nibble.env.workers.tasks import GradingTask

(ROW,) = load_dataset([{"Question": "2+2?", "Answer": "4", "level": 3}]).rows


def graders_for(code, folder, timeout=30.0, workers=1, **more):
    environment = code if isinstance(code, Environment) else Environment(load_reward(code))
    return contextlib.closing(
        Graders(pack({None: environment}), GraderLimits(workers, timeout, timeout, **more), folder / "log")
    )


def task(*answers, row=ROW):
    return GradingTask(None, row, answers)


def all_of(graders, work):
    async def gathered():
        return await asyncio.gather(*work)

    return graders.wait(gathered())


def grade_all(reward, answers, folder, row=ROW, **options):
    with graders_for(reward, folder, **options) as graders:
        return [grade for [grade] in all_of(graders, [graders.grade(task(a, row=row)) for a in answers])]


def grade_group(reward, answers, folder):
    with graders_for(reward, folder) as graders:
        return graders.wait(graders.grade(task(*answers), grouped=True))


def endings(grades):
    return [(grade.outcome, grade.fault, grade.reward) for grade in grades]
