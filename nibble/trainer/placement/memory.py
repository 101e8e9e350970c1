"""Estimates the memory of the learner and of an engine. docs/scaling.md compares the estimates with measured peaks."""

from dataclasses import dataclass

from nibble.config.settings import Settings
from nibble.config.shape import Shape

Parts = dict[str, float]  # bytes, by what they hold

LOGITS_AT_ONCE = {False: 1 << 25, True: 1 << 30}  # how many logits the learner holds, by whether it is on a GPU
PREFILL_TOKENS = 2048  # the torch engine starts about this many in a step, which bounds its memory and latency
_CUDA_CONTEXT, _VLLM_ON_GPU = 1.5e9, 4e9  # the second has its CUDA graphs and a step's activations
MOST_RUNNING = {False: 128, True: 1024}  # the most sequences in a decoding step, by whether it is on a GPU


@dataclass(frozen=True)
class Workload:
    """The model and the sizes of a run's work, from which memory and speed are estimated."""

    shape: Shape
    settings: Settings
    longest: int  # tokens of a prompt with its answer
    cuda: bool
    bf16: bool

    @property
    def element_bytes(self) -> int:
        """The bytes of one number in the precision of the matrix products."""
        return 2 if self.bf16 else 4

    @property
    def answers(self) -> int:
        """The number of answers in an update."""
        return self.settings.batch.prompts * self.settings.batch.answers_per_prompt

    @property
    def answer_limit(self) -> int:
        """The most tokens in an answer. `turns.max_tokens` can leave fewer than `sampling.max_new_tokens`."""
        return min(self.settings.sampling.max_new_tokens, self.longest)

    @property
    def in_flight(self) -> int:
        schedule = self.settings.schedule
        return self.answers * min(schedule.max_staleness + 1, schedule.updates)

    @property
    def most_running(self) -> int:
        return MOST_RUNNING[self.cuda]

    @property
    def weight_bytes(self) -> float:
        return self.element_bytes * self.shape.parameters

    def cache_bytes(self, tokens: float, tensor_parallel: int = 1) -> float:
        """Returns the bytes of KV cache that this many tokens take on each of an engine's devices."""
        shape, element = self.shape, self.element_bytes if self.cuda else 4  # the CPU's cache is fp32
        heads = max(1, shape.kv_heads / tensor_parallel)
        return tokens * 2 * shape.layers * heads * shape.head * element


def trained_parameters(shape: Shape, s: Settings) -> int:
    """Returns about how many of the policy's parameters are trained: an adapter's, or all of them."""
    return s.lora.rank * shape.layers * (11 * shape.width + 3 * shape.inner) if s.lora.rank else shape.parameters


def learner(work: Workload, shards: int, micro_tokens: int, recompute: bool, held_tokens: int = 0) -> Parts:
    """Returns the learner's memory on each of its devices, in bytes by purpose.

    `shards` devices share one copy of the weights, and a micro-batch has `micro_tokens` tokens. With `recompute`, every
    micro-batch uses activation checkpointing. One that does keeps `held_tokens` tokens' worth of activations.
    """
    shape, s, element = work.shape, work.settings, work.element_bytes
    models = 2 if s.algorithm == "ppo" else 1
    trained = trained_parameters(shape, s)
    if s.lora.rank:
        weights = work.weight_bytes + 4 * trained
    else:
        weights = 4 * trained + (work.weight_bytes if work.bf16 and shards == 1 else 0)
    # The embeddings and two layers are whole at a time, as are their gradients until these are reduced in fp32.
    gathered = (shape.embeddings + 2 * shape.layer) * element
    gathered += 0 if s.lora.rank else gathered + 2 * 4 * shape.layer
    parts = {
        "weights": models * weights / shards,
        "gradient and optimiser": models * 12 * trained / shards,
        "reference model": work.weight_bytes / shards if s.loss.kl and not s.lora.rank else 0,
        "activations": _activations(work, micro_tokens, recompute, held_tokens),
        "logits": _logits(work, max(micro_tokens, work.longest))
        + (0 if s.lora.rank else 2 * 4 * shape.width * shape.vocabulary),
        "gathered layers": gathered if shards > 1 else 0,
        "CUDA": _CUDA_CONTEXT * work.cuda,
    }
    return {name: size for name, size in parts.items() if size}


def held_tokens(work: Workload, micro_tokens: int, recompute: bool, spare: float) -> int:
    """Returns how many tokens' worth of activations a checkpointed micro-batch can keep, given `spare` more bytes."""
    if not work.shape.known:
        return 0
    longest = _checkpointed_tokens(work, micro_tokens, recompute)
    room = _activations(work, micro_tokens, recompute, 0) + spare - _checkpointed_bytes(work, longest)
    return int(min(longest, max(0, room) / (work.shape.layers * _saved_per_token(work))))


def _activations(work: Workload, micro_tokens: int, recompute: bool, held: int) -> float:
    layers = work.shape.layers
    whole = 0 if recompute else min(micro_tokens, work.answers * work.longest) * _saved_per_token(work) * (layers + 1)
    return max(
        whole,
        _checkpointed_bytes(work, _checkpointed_tokens(work, micro_tokens, recompute))
        + held * _saved_per_token(work) * layers,
    )


def _checkpointed_tokens(work: Workload, micro_tokens: int, recompute: bool) -> int:
    """Returns the number of tokens in the largest micro-batch that uses activation checkpointing."""
    packed = min(micro_tokens, work.answers * work.longest) if recompute else 0
    return max(packed, work.longest if work.longest > micro_tokens else 0)


def _saved_per_token(work: Workload) -> float:
    """Returns the bytes that one layer saves of one token, for the backward pass."""
    shape, element = work.shape, work.element_bytes
    attention = 5 * shape.heads * shape.head * (element if work.cuda else 4)
    return 2 * (4 + element) * shape.width + attention + 4 * element * shape.inner * shape.used


def _checkpointed_bytes(work: Workload, tokens: int) -> float:
    """Returns a micro-batch's bytes under checkpointing: each layer's input, and one layer whole with its gradients.

    The logits are freed before any layer is recomputed, so that layer takes their place first.
    """
    one_layer = max(0, tokens * 2 * _saved_per_token(work) - _logits(work, tokens))
    return tokens * 4 * work.shape.width * work.shape.layers + one_layer


def _logits(work: Workload, tokens: int) -> float:
    return min(LOGITS_AT_ONCE[work.cuda], tokens * work.shape.vocabulary) * work.element_bytes


def engine(work: Workload, kind: str, tensor_parallel: int) -> Parts:
    """Returns an engine's memory on each of its devices, in bytes by purpose, without the KV cache."""
    shape = work.shape
    parts = {"weights": work.weight_bytes / tensor_parallel}
    if kind == "vllm":
        return parts | {"vLLM": _VLLM_ON_GPU if work.cuda else 1.5e9}
    if shape.tied and not work.cuda:  # the head is kept in the layout of the CPU's kernels
        parts["weights"] += work.element_bytes * shape.embeddings
    tokens = max(PREFILL_TOKENS, work.longest)
    step = tokens * 4 * (4 * shape.width + 3 * shape.inner * shape.used) + 3 * 4 * work.most_running * shape.vocabulary
    return parts | {"activations": step} | ({"CUDA": _CUDA_CONTEXT} if work.cuda else {})


def total(parts: Parts) -> float:
    return sum(parts.values())
