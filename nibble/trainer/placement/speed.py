"""A rough model of GPU speed, for the planner's split and for the simulator. It has not been checked on a GPU."""

from dataclasses import dataclass

from nibble.config.machine import Gpu
from nibble.config.settings import Settings
from nibble.trainer.placement.memory import Workload

MEAN_SHARE = 0.25  # the mean answer is assumed to be this fraction of `max_new_tokens`

_FLOPS_SHARE, _BANDWIDTH_SHARE = 0.4, 0.7  # the fractions of a GPU's advertised peaks that are reached
_STEP_SECONDS = 0.003  # to schedule and launch a decoding step
_NETWORK = 20e9  # bytes a second, from the learner to the engines


def expected_share(s: Settings) -> float:
    """Returns the fraction of its limit that the mean answer is taken to have."""
    return 1.0 if s.sampling.ignore_eos else MEAN_SHARE


@dataclass(frozen=True)
class Speeds:
    """Estimates how long a workload's steps take on one kind of GPU."""

    work: Workload
    gpu: Gpu
    mean_share: float = MEAN_SHARE

    @property
    def passes(self) -> float:
        """How many forward passes the learner's work on a token is worth."""
        s = self.work.settings
        # A backward pass is worth two forward, or one with frozen weights.
        passes = (2 if s.lora.rank else 3) + 1 - 1 / s.batch.minibatches
        return passes * (2 if s.algorithm == "ppo" else 1) + bool(s.loss.kl)

    def step(self, running: float, cached_tokens: float, tensor_parallel: int) -> float:
        """Returns the seconds of one decoding step for `running` answers that have `cached_tokens` in all."""
        work = self.work
        read = work.weight_bytes / tensor_parallel + work.cache_bytes(cached_tokens, tensor_parallel)
        flops = 2 * work.shape.active * running / tensor_parallel
        busy = max(read / (_BANDWIDTH_SHARE * self.gpu.bandwidth), flops / (_FLOPS_SHARE * self.gpu.flops))
        return _STEP_SECONDS + busy

    def learn(self, tokens: float, context: float, learners: int) -> float:
        """Returns the learners' seconds to train on `tokens` tokens, each after `context` others on average."""
        shape = self.work.shape
        forward = 2 * shape.active + 4 * shape.layers * shape.heads * shape.head * context
        return tokens * forward * self.passes / (learners * _FLOPS_SHARE * self.gpu.flops)

    def transfer(self) -> float:
        return 0.0 if self.work.settings.lora.rank else self.work.weight_bytes / _NETWORK

    def update(self, learners: int, engines: int, tensor_parallel: int, kv_bytes: float) -> float:
        """Returns the seconds from one update to the next, once generation and learning overlap steadily.

        Each engine has `tensor_parallel` GPUs, with `kv_bytes` of KV cache on each.
        """
        work, s = self.work, self.work.settings
        limit = work.answer_limit
        mean, tokens = limit * self.mean_share, work.answers * limit * self.mean_share
        context = work.longest - limit + mean  # long answers hold more of the tokens, so it is not half the mean
        engines = min(engines, work.in_flight // s.batch.answers_per_prompt)  # a group stays on one engine
        room = kv_bytes / work.cache_bytes(context, tensor_parallel)
        running = max(1, min(work.in_flight / engines, room, work.most_running))
        generating = tokens / (engines * running) * self.step(running, running * context, tensor_parallel)
        crowd = running / 4  # how many answers run beside the longest, on average, as the others end
        longest = limit * self.step(crowd, crowd * context, tensor_parallel)
        learning = self.learn(tokens, context, min(learners, work.answers)) + self.transfer()
        round_trip = max(generating, longest) + learning
        return max(generating, learning, round_trip / (s.schedule.max_staleness + 1))
