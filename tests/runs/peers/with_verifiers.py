"""Records, dumps and trains on verifiers' own classes. test_others.py runs this in verifiers' environment."""

import asyncio
import sys
from pathlib import Path
from types import SimpleNamespace

import verifiers.v1 as vf
from samples import run, sample
from verifiers.v1.episode import GroupInfo, TrainRunInfo, TrainWorkInfo
from verifiers.v1.utils.trace_store import write_episode

import nibble
from nibble.backends.verifiers import environment


class Sum(vf.TaskData):
    answer: str


class SumTask(vf.Task[Sum]):
    @vf.reward(weight=0.5)
    async def digits(self, trace):
        if trace.last_reply.startswith("q"):
            raise vf.SandboxError("the box is gone")
        if trace.last_reply == "raise":
            raise KeyError("oops")
        return sum(map(str.isdigit, trace.last_reply)) / 4


class BoxedTask(SumTask):
    @vf.reward
    async def files(self, runtime):
        return 1.0


class Sums(vf.Taskset[SumTask]):
    kind = SumTask

    def load(self):
        return [self.kind(Sum(prompt=f"{n}+{n}?", answer=str(2 * n))) for n in range(20)]


class Boxed(Sums):
    kind = BoxedTask


async def episode(task, reply, error=None, **more):
    said = [{"message": vf.UserMessage(content=task.data.prompt)}]
    said += [{"parent": 0, "message": vf.AssistantMessage(content=reply), "sampled": True}] if reply else []
    about = vf.TraceTask(type="SumTask", data=task.data, key=task.key)
    trace = vf.Trace(task=about, agent={"config": vf.AgentConfig()}, nodes=said, **more)
    try:
        if error:
            raise error
        await task.score(trace)
        trace.ok = True
    except (vf.RolloutError, TimeoutError) as failure:
        trace.record_error(failure)
    run = TrainRunInfo(id="r", work=TrainWorkInfo(step=3))
    return vf.Episode(task=about, traces=[trace], ok=trace.ok, group=GroupInfo(id="g"), run=run)


async def episodes(task):
    return [
        await episode(task, "1234"),
        await episode(task, "12", stop_condition="max_turns"),
        await episode(task, "q"),
        await episode(task, "raise"),
        await episode(task, None, vf.ProviderError("429")),
        await episode(task, "1", TimeoutError("scoring"), is_timeout=True),
    ]


model, folder = sys.argv[1], Path(sys.argv[2])
taskset = Sums(vf.TasksetConfig())
found = asyncio.run(episodes(next(iter(taskset))))
for each in found:
    write_episode(folder, each)
try:
    environment(Boxed(vf.TasksetConfig()))
except nibble.ConfigError as refusal:
    (folder / "refusal").write_text(str(refusal))
tuning = {"sampling": {"max_new_tokens": 8}, "schedule": {"updates": 12}, "optimizer": {"lr": 5e-3}}


def train(_, **given):
    nibble.train(model, **given, gpus=0, out=folder / "trained", **tuning).wait()


with nibble.record(folder / "recorded", reward=SumTask) as rec:
    run(sample("verifiers"), nibble=SimpleNamespace(train=train), rec=rec, episodes=found, step=3, taskset=taskset)
