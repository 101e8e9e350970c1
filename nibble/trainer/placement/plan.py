"""The planner's result, `Plan`, and the text that shows it to the user."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from nibble.trainer.placement.memory import Parts, total

Transfer = Literal["memory", "files", "adapters", "ipc", "nccl"]

NODE_ADDRESS = "NIBBLE_NODE_ADDRESS"  # the environment variable that tells a worker on a cluster its IP address

_TRANSFERS = {
    "memory": "through shared memory",
    "files": "through files",
    "adapters": "as LoRA adapter files",
    "ipc": "by CUDA IPC",
    "nccl": "by NCCL",
}


@dataclass(frozen=True)
class Checkpointing:
    """Decides how much activation checkpointing a micro-batch gets. `Plan` explains the fields."""

    always: bool = False  # `Plan.recompute`
    held_tokens: int = 0
    longest: int = 0

    def fraction(self, tokens: int, micro_tokens: int) -> float:
        """Returns the fraction of layers to recompute for a micro-batch of `tokens`, under a budget of `micro_tokens`.

        The plan has room for two cases: `micro_tokens` with nothing recomputed, and `longest` with `held_tokens`.
        Memory grows in proportion to both numbers, so every case on the line between those two fits as well.
        """
        if self.always:
            return max(0, 1 - self.held_tokens / tokens)
        if tokens <= micro_tokens:
            return 0
        shortness = (self.longest - tokens) / (self.longest - micro_tokens) if tokens < self.longest else 0
        return max(0, 1 - (self.held_tokens + shortness * max(0, micro_tokens - self.held_tokens)) / tokens)


@dataclass(frozen=True)
class Plan:
    """How a run uses its devices: the learners and engines, the route for weights, and the memory that each needs."""

    gpus: int
    engine: Literal["torch", "vllm"]
    engines: int
    tensor_parallel: int  # the devices of each engine
    learners: int  # 0 in an evaluation
    shards: int  # learners that share one copy of the weights
    transfer: Transfer
    bf16: bool
    micro_tokens: int
    recompute: bool  # activation checkpointing for every micro-batch, and not only for overlong answers
    kv_bytes: float  # the KV cache's size on each of an engine's devices
    learner_memory: Parts  # on each device
    engine_memory: Parts  # empty where the servers are not nibble's
    peak_bytes: float  # on the fullest GPU, or on the CPU in all
    capacity: float  # the bytes of one GPU, or of the machine's memory on the CPU
    reasons: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    longest: int = 0  # tokens of the longest rollout that was planned for
    held_tokens: int = 0  # how many tokens' worth of activations that rollout can keep without recomputing them

    @property
    def checkpointing(self) -> Checkpointing:
        return Checkpointing(self.recompute, self.held_tokens, self.longest)

    def learns_in_place(self, lora_rank: int | None) -> bool:
        """Returns whether the learner trains the weights directly in the shared memory that the engines load from."""
        return self.transfer == "memory" and not self.gpus and self.learners == 1 and not lora_rank

    def needs_learner(self, lora_rank: int | None) -> bool:
        """Returns whether an engine can load only the weights that the learner has at that moment."""
        return self.transfer == "nccl" or self.learns_in_place(lora_rank)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        unit = "GPU" if self.gpus else "process"
        sharding = f", FSDP2 in shards of {self.shards}" if self.learners > 1 else ""
        each = f", each on {self.tensor_parallel} GPUs" if self.tensor_parallel > 1 else ""
        where = "on the fullest GPU" if self.gpus else "in all"
        given = f", given weights {_TRANSFERS[self.transfer]}" if self.learners else ""
        learner = [
            f"Learner   {_count(self.learners, unit)}{sharding}, {'bf16' if self.bf16 else 'fp32'}, "
            f"micro-batches of {self.micro_tokens:,} tokens{', activations recomputed' * self.recompute}",
            f"          {_parts(self.learner_memory)}",
        ]
        lines = [
            *(learner if self.learners else ()),
            f"Engines   {self.engines:,} of {self.engine}{each}{given}",
            f"          {_parts(self.engine_memory) if self.engine_memory else 'already running'}",
            f"Memory    about {gigabytes(self.peak_bytes)} of {gigabytes(self.capacity)} {where}",
            "",
            *(f"- {reason}" for reason in self.reasons),
            *(f"warning: {warning}" for warning in self.warnings),
        ]
        return "\n".join(lines)


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.{0 if size >= 1e11 else 1}f} GB"


def size_in_words(size: float) -> str:
    return gigabytes(size) if size >= 1e9 else f"{max(size / 1e6, 0.1):.{0 if size >= 1e7 else 1}f} MB"


def _count(number: int, unit: str) -> str:
    return f"{number:,} {unit}{'' if number == 1 else 'es' if unit.endswith('s') else 's'}"


def _parts(parts: Parts) -> str:
    listed = ", ".join(f"{name} {size / 1e9:.1f}" for name, size in parts.items() if size >= 5e7)
    return f"{gigabytes(total(parts))} each" + (f" ({listed})" if listed else "")
