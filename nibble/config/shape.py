"""A decoder's dimensions, which are all that the planner knows of a model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

_UNTIED = ("llama", "qwen", "mistral", "mixtral", "gpt_oss")  # in transformers, unless their config says otherwise


@dataclass(frozen=True)
class Shape:
    """The dimensions of a decoder-only transformer."""

    width: int  # the hidden size
    layers: int
    heads: int
    kv_heads: int
    head: int  # the size of one attention head
    inner: int  # the feed-forward layer's hidden size, summed over its experts
    vocabulary: int
    tied: bool = False  # the output head shares the embeddings' weights
    used: float = 1.0  # the share of `inner` that one token passes through, which is less with experts

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Shape":
        """Returns the shape that the contents of a model's config.json describe."""
        width = config.get("hidden_size") or config.get("n_embd") or 0
        heads = config.get("num_attention_heads") or config.get("n_head") or 1
        experts = config.get("num_local_experts") or config.get("num_experts") or config.get("n_routed_experts")
        inner = (experts and config.get("moe_intermediate_size")) or config.get("intermediate_size")
        return cls(
            width=width,
            layers=config.get("num_hidden_layers") or config.get("n_layer") or 0,
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head=config.get("head_dim") or width // heads,
            inner=(inner or 8 * width // 3) * (experts or 1),
            vocabulary=config.get("vocab_size", 0),
            tied=config.get("tie_word_embeddings", not str(config.get("model_type")).startswith(_UNTIED)),
            used=min(1.0, (config.get("num_experts_per_tok") or experts) / experts) if experts else 1.0,
        )

    @classmethod
    def typical(cls, parameters: float) -> "Shape":
        """Returns the shape of the nearest well-known model, with as many layers as give this many parameters."""
        near = min(_KNOWN, key=lambda shape: max(shape.parameters / parameters, parameters / shape.parameters))
        return replace(near, layers=max(1, round((parameters - near.embeddings) / near.layer)))

    @property
    def known(self) -> bool:
        """False if config.json has its own names for the width or the number of layers, which are then 0."""
        return bool(self.width and self.layers)

    @property
    def layer(self) -> int:
        """The number of parameters in one decoder layer."""
        return 2 * self.width * self.head * (self.heads + self.kv_heads) + 3 * self.width * self.inner

    @property
    def embeddings(self) -> int:
        return self.width * self.vocabulary * (1 if self.tied else 2)

    @property
    def active(self) -> float:
        """The number of parameters that multiply one token, so without idle experts and the input embeddings."""
        return self.layers * (self.layer - 3 * self.width * self.inner * (1 - self.used)) + self.width * self.vocabulary

    @property
    def parameters(self) -> int:
        return self.layers * self.layer + self.embeddings


_KNOWN = (
    Shape(576, 30, 9, 3, 64, 1536, 49152, tied=True),  # SmolLM2-135M
    Shape(896, 24, 14, 2, 64, 4864, 151936, tied=True),  # Qwen2.5-0.5B
    Shape(1536, 28, 12, 2, 128, 8960, 151936, tied=True),  # Qwen2.5-1.5B
    Shape(3584, 28, 28, 4, 128, 18944, 152064),  # Qwen2.5-7B
    Shape(5120, 64, 40, 8, 128, 27648, 152064),  # Qwen2.5-32B
    Shape(8192, 80, 64, 8, 128, 28672, 128256),  # Llama 3 70B
    Shape(16384, 126, 128, 8, 128, 53248, 128256),  # Llama 3 405B
)
