"""Records ART's own groups. test_others.py runs this in ART's environment."""

import sys

import art
from openai.types.chat import ChatCompletionMessage
from openai.types.chat.chat_completion import Choice
from samples import run, sample

import nibble


async def rollout(ending, reward=0.0, **metrics):
    if isinstance(ending, Exception):
        raise ending
    choice = Choice(finish_reason=ending, index=0, message=ChatCompletionMessage(role="assistant", content="4"))
    return art.Trajectory(
        messages_and_choices=[{"role": "user", "content": "2+2"}, choice], reward=reward, metrics=metrics
    )


def rollouts():
    failures = [nibble.SandboxError("no image"), TimeoutError("slow"), ConnectionError("refused")]
    first = art.TrajectoryGroup([rollout("stop", 1.0), rollout("length"), *map(rollout, failures)])
    judged = art.TrajectoryGroup([rollout("stop", 0.7, independent_reward=0.25)])
    return [first, judged]


run(
    sample("art").replace("runs/a", sys.argv[1]).replace("step=step)", "step=step, loss=0.5)"),
    art=art,
    nibble=nibble,
    rollouts=rollouts,
)
