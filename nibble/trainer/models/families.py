"""What nibble knows about transformers' architectures: which can be packed, and where their parts are."""

from typing import Any

from torch import nn

# Packing is sound only where tokens meet in attention alone, or in a layer that decoder.py runs sequence by
# sequence. Each of these model types is tested against transformers, in tests/trainer/test_families.py.
PACKED = (
    "llama",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "qwen3_5_text",
    "qwen3_5_moe_text",
    "gemma3_text",
    "gpt_oss",
)
_NORMS_ADD_ONE = ("gemma3_text", "qwen3_5_text", "qwen3_5_moe_text")
_FIXED_ROPES = ("default", "linear", "llama3", "yarn")  # the others change with the length of the batch


def slow_path_reason(config: Any) -> str | None:
    """Returns why this model's sequences cannot be packed end to end in one forward pass, or None if they can."""
    text = config.get_text_config()
    if text.model_type not in PACKED:
        return f"nibble packs the sequences of {', '.join(PACKED)}, and this model is {text.model_type}"
    if getattr(text, "final_logit_softcapping", None) or getattr(text, "use_bidirectional_attention", False):
        return "nibble does not pack a model with capped logits or bidirectional attention"
    ropes = text.rope_parameters
    for rope in [ropes] if "rope_type" in ropes else ropes.values():  # Gemma 3 has one for each kind of layer
        if rope["rope_type"] not in _FIXED_ROPES:
            return f"nibble does not pack a model with {rope['rope_type']} rotary embeddings"
    return None


def is_recurrent(config: Any) -> bool:
    """Returns whether some of the model's layers carry a state from token to token, in place of keys and values."""
    return "linear_attention" in (getattr(config.get_text_config(), "layer_types", None) or ())


def is_dense(model: Any) -> bool:
    """Returns whether a packable model has no experts and no recurrent layers, so its kernels never vary."""
    return not is_recurrent(model.config) and not any(hasattr(layer.mlp, "experts") for layer in body_of(model).layers)


def norms_add_one(config: Any) -> bool:
    """Returns whether a packable model's RMSNorm scales by one plus its weight, and not by the weight itself."""
    return config.get_text_config().model_type in _NORMS_ADD_ONE


def body_of(model: Any) -> Any:
    """Returns the stack of decoder layers, without the output head and without a multimodal model's other towers."""
    return getattr(model.base_model, "language_model", model.base_model)


def freeze_other_towers(model: Any) -> None:
    """Freezes the parts of a multimodal model that text never reaches, such as its vision encoder."""
    if (body := body_of(model)) is not model.base_model:
        for tower in model.base_model.children():
            if tower is not body:
                tower.requires_grad_(False)


def layers_of(model: Any) -> Any:
    """Returns the decoder layers of any model: the largest list of modules in its body."""
    lists = (part for part in body_of(model).modules() if isinstance(part, nn.ModuleList))
    return max(lists, key=lambda layers: sum(parameter.numel() for parameter in layers.parameters()))
