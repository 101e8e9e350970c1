"""Tiny randomly initialised models with a character tokenizer, built with no download."""

import string

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, processors

START, END, OTHER_END = 0, 1, 2
SPECIALS = ["<s>", "</s>", "<end>", "<unk>"]
VOCABULARY = [*SPECIALS, *string.ascii_lowercase, *string.digits, *" .,:?+=\n"]
TEMPLATE = "<s>{% for m in messages %}{{ m.content }}\n{% endfor %}{% if add_generation_prompt %}={% endif %}"
FAST = ["llama", "qwen2", "qwen3"]

_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_ALTERNATING = {"head_dim": 16, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_HYBRID = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_OWN = {
    "qwen2": {"tie_word_embeddings": False},
    "qwen3": {"head_dim": 16},
    "mistral": {"sliding_window": 6},
    "qwen3_moe": _EXPERTS,
    "gemma3_text": _ALTERNATING | {"query_pre_attn_scalar": 24},
    "gemma2": _ALTERNATING | {"final_logit_softcapping": 3.0},
    "gpt_oss": _ALTERNATING | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 16},
    "granite": {"logits_scaling": 2.0},
}
_TOWERS = {
    "gemma3": {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2},
    "qwen3_5": {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32},
}


def tiny_model(family, seed=0, **changes):
    """`gemma3` and `qwen3_5` are multimodal, and `changes` are to their text half."""
    text = f"{family}_text" if family in _TOWERS else family
    shape = {
        "vocab_size": len(VOCABULARY),
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 512,
        "bos_token_id": START,
        "eos_token_id": END,
        "pad_token_id": None,
        "initializer_range": 0.2,
    }
    if family != "gpt2":
        shape |= {"intermediate_size": 48, "num_key_value_heads": 2, "tie_word_embeddings": True}
    shape |= _OWN.get(text, {}) | changes
    kind = transformers.AutoModelForCausalLM
    if family in _TOWERS:
        kind = transformers.AutoModelForImageTextToText
        shared = {name: shape[name] for name in ("initializer_range", "tie_word_embeddings")}
        shape = {"text_config": shape, "vision_config": _TOWERS[family], **shared}
    torch.manual_seed(seed)
    model = kind.from_config(transformers.AutoConfig.for_model(family, **shape))
    with torch.no_grad():  # biases start at 0 and norms at 1, where leaving them out would not show
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
    return model.eval()


def tiny_tokenizer(template=TEMPLATE, spell=()):
    core = Tokenizer(models.BPE({token: n for n, token in enumerate(VOCABULARY)}, [], unk_token="<unk>"))
    core.decoder = decoders.Fuse()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", START)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        unk_token="<unk>",
        extra_special_tokens=["<end>"],
        chat_template=template,
    )
    tokenizer.add_tokens([text.removesuffix("</s>") for text in spell])
    return tokenizer


def save_tiny(folder, family="llama", template=TEMPLATE, spell=(), **changes):
    """Each text in `spell` is one more token, so that the model can write it at one stroke."""
    model = tiny_model(
        family,
        vocab_size=len(VOCABULARY) + len(spell),
        **changes | ({"max_position_embeddings": 2048} if spell else {}),
    )
    model.generation_config.eos_token_id = [END, OTHER_END]
    model.save_pretrained(folder)
    tiny_tokenizer(template, spell).save_pretrained(folder)
    return folder


def teach(folder, texts, steps=120):
    """Trains a saved model on these texts, from each `=` to the next end token."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    batch = tokenizer(texts, add_special_tokens=False, padding=True, return_tensors="pt")
    ids, labels = batch["input_ids"], torch.full_like(batch["input_ids"], -100)
    speaking = torch.zeros(len(ids), dtype=torch.bool)
    for place in range(ids.shape[1]):
        own = speaking & batch["attention_mask"][:, place].bool()
        labels[own, place] = ids[own, place]
        speaking = (speaking | (ids[:, place] == VOCABULARY.index("="))) & (ids[:, place] != END)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        model(input_ids=ids, labels=labels).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
