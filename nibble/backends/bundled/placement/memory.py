"""How many bytes the learner and an engine need. docs/scaling.md compares these estimates with measured peaks."""

from dataclasses import dataclass

from nibble.backends.inputs.shape import Shape
from nibble.backends.settings.sections import Settings

Parts = dict[str, float]  # bytes, by what they hold

_LOGITS = 1 << 25  # that the learner computes at once
_PREFILL = 2048  # tokens that the torch engine starts at once
_CUDA_CONTEXT, _VLLM_ON_GPU = 1.5e9, 4e9  # the second has its CUDA graphs and a step's activations
MOST_RUNNING = {False: 128, True: 1024}  # sequences in a decoding step; beyond these a token gets no cheaper


@dataclass(frozen=True)
class Workload:
    """What there is to hold and to compute, wherever it goes."""

    shape: Shape
    settings: Settings
    longest: int  # tokens of a prompt with its answer
    cuda: bool
    bf16: bool

    @property
    def element(self) -> int:
        """The bytes of a number in a matrix product."""
        return 2 if self.bf16 else 4

    @property
    def answers(self) -> int:
        """In an update."""
        return self.settings.batch.prompts * self.settings.batch.answers_per_prompt

    @property
    def in_flight(self) -> int:
        schedule = self.settings.schedule
        return self.answers * min(schedule.max_staleness + 1, schedule.updates)

    @property
    def most_running(self) -> int:
        return MOST_RUNNING[self.cuda]

    @property
    def weight_bytes(self) -> float:
        return self.element * self.shape.parameters

    def cache_bytes(self, tokens: float, tensor_parallel: int = 1) -> float:
        """On each of an engine's devices. The CPU keeps keys and values in fp32."""
        shape, element = self.shape, self.element if self.cuda else 4
        heads = max(1, shape.kv_heads / tensor_parallel)
        return tokens * 2 * shape.layers * heads * shape.head * element


def learner(work: Workload, shards: int, micro_tokens: int, recompute: bool) -> Parts:
    """On each of its devices."""
    shape, s, element = work.shape, work.settings, work.element
    models = 2 if s.algorithm == "ppo" else 1
    if s.lora.rank:
        trained = s.lora.rank * shape.layers * (11 * shape.width + 3 * shape.inner)
        weights = work.weight_bytes + 4 * trained
    else:
        trained = shape.parameters
        weights = 4 * trained + (work.weight_bytes if work.bf16 and shards == 1 else 0)
    # The embeddings and two layers are whole at a time, as are their gradients until these are reduced in fp32.
    gathered = (shape.embeddings + 2 * shape.layer) * element
    gathered += 0 if s.lora.rank else gathered + 2 * 4 * shape.layer
    parts = {
        "weights": models * weights / shards,
        "gradient and optimiser": models * 12 * trained / shards,
        "reference model": work.weight_bytes / shards if s.loss.kl and not s.lora.rank else 0,
        "activations": _activations(work, micro_tokens, recompute),
        "logits": min(_LOGITS, max(micro_tokens, work.longest) * shape.vocabulary) * (element + 12 * work.cuda)
        + (0 if s.lora.rank else 2 * 4 * shape.width * shape.vocabulary),
        "gathered layers": gathered if shards > 1 else 0,
        "CUDA": _CUDA_CONTEXT * work.cuda,
    }
    return {name: size for name, size in parts.items() if size}


def _activations(work: Workload, micro_tokens: int, recompute: bool) -> float:
    shape, element = work.shape, work.element
    attention = 5 * shape.heads * shape.head * (element if work.cuda else 4)
    layer = 2 * (4 + element) * shape.width + attention + 4 * element * shape.inner  # saved for each token
    # With recomputation, a token keeps only each layer's input, and one layer at a time whole.
    lean = 4 * shape.width * shape.layers + 2 * layer
    packed = min(micro_tokens, work.answers * work.longest) * (lean if recompute else layer * (shape.layers + 1))
    return max(packed, work.longest * lean if work.longest > micro_tokens else 0)


def engine(work: Workload, kind: str, tensor_parallel: int) -> Parts:
    """On each of its devices, without the KV cache."""
    shape = work.shape
    parts = {"weights": work.weight_bytes / tensor_parallel}
    if kind == "vllm":
        return parts | {"vLLM": _VLLM_ON_GPU if work.cuda else 1.5e9}
    if shape.tied and not work.cuda:  # the head is kept in the layout of the CPU's kernels
        parts["weights"] += work.element * shape.embeddings
    tokens = max(_PREFILL, work.longest)
    step = tokens * 4 * (4 * shape.width + 3 * shape.inner) + 3 * 4 * work.most_running * shape.vocabulary
    return parts | {"activations": step} | ({"CUDA": _CUDA_CONTEXT} if work.cuda else {})


def total(parts: Parts) -> float:
    return sum(parts.values())
