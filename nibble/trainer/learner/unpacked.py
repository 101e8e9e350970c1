"""Scores one answer under a model that cannot be packed, through transformers' own forward pass and attention."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nibble.trainer.messages import Answer, Ints
from nibble.trainer.models.logprobs import LOGITS_IN_FP32, Kept, chosen_logprobs


def hidden_unpacked(model: Any, prompt: Ints, answer: Answer) -> Tensor:
    """Returns the last hidden state before each token that the model sampled: [tokens, width]."""
    return _sampled_rows(_forward(model.base_model, prompt, answer).last_hidden_state, answer)


def score_unpacked(model: Any, prompt: Ints, answer: Answer, temperature: float) -> Tensor:
    """Returns the log-probability [tokens] of each token that the model sampled, holding few logits at a time.

    The model computes logits for the last position only, and `_logits` computes the others in chunks. If the two
    disagree on that last position, the model does something that `_logits` does not, so it computes all positions.
    """
    head, inputs = model.get_output_embeddings(), list[Tensor]()

    def last_row_only(_: Any, given: tuple[Tensor]) -> Tensor:
        inputs.append(given[0])
        return given[0][:, -1:]

    with head.register_forward_pre_hook(last_row_only):
        last_logits = _forward(model, prompt, answer).logits.float()
    targets = torch.from_numpy(answer.tokens[answer.own]).long().to(model.device)
    if len(inputs) != 1 or not torch.allclose(_logits(model, inputs[0][:, -1:]).float(), last_logits, equal_nan=True):
        logits = _sampled_rows(_forward(model, prompt, answer).logits, answer)
        return chosen_logprobs(logits, targets, temperature, answer.kept)
    hidden, size, pieces = _sampled_rows(inputs[0], answer), max(1, LOGITS_IN_FP32 // last_logits.shape[-1]), []
    for start in range(0, len(hidden), size):
        rows = slice(start, start + size)
        work = partial(_score, model, targets[rows], temperature, answer.kept and answer.kept[rows])
        last = start + size >= len(hidden)  # the backward pass begins with it, so its logits are kept
        pieces.append(work(hidden[rows]) if last else checkpoint(work, hidden[rows], use_reentrant=False))
    return torch.cat(pieces)


def _score(model: Any, targets: Tensor, temperature: float, kept: Kept, hidden: Tensor) -> Tensor:
    return chosen_logprobs(_logits(model, hidden), targets, temperature, kept)


def _logits(model: Any, hidden: Tensor) -> Tensor:
    """Returns the logits for `hidden`: the head's output, with Cohere's or Granite's scaling or Gemma's cap."""
    config = model.config.get_text_config()
    logits: Tensor = model.get_output_embeddings()(hidden)
    if factor := getattr(config, "logit_scale", None):
        logits = logits * factor
    if divisor := getattr(config, "logits_scaling", None):
        logits = logits / divisor
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = (logits / cap).tanh() * cap
    return logits


def _forward(model: Any, prompt: Ints, answer: Answer) -> Any:
    tokens = torch.from_numpy(np.concatenate([prompt, answer.tokens[:-1]])).long().to(model.device)
    return model(input_ids=tokens[None], use_cache=False)


def _sampled_rows(output: Tensor, answer: Answer) -> Tensor:
    """Returns the rows of `output` [1, tokens, ...] that predict the tokens which the model sampled."""
    return output[0, -len(answer.tokens) :][torch.from_numpy(answer.own).to(output.device)]
