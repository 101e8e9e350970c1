"""Scores one answer under a model that cannot be packed, through transformers' own forward pass and attention."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nibble.trainer.messages import Answer, Ints
from nibble.trainer.models.logprobs import LOGITS_IN_FP32, Kept, chosen_logprobs


def hidden_alone(model: Any, prompt: Ints, answer: Answer) -> Tensor:
    """Returns the last hidden state before each token that the model sampled: [tokens, width]."""
    return _own_rows(_forward(model.base_model, prompt, answer).last_hidden_state, answer)


def score_alone(model: Any, prompt: Ints, answer: Answer, temperature: float) -> Tensor:
    """Returns the log-probability of each token that the model sampled, holding few rows of logits at a time.

    The model's head is given only the last row, and the others go through it here. If that row shows that the
    model does something to its logits that `_logits` does not, the model computes them all itself.
    """
    head, inputs = model.get_output_embeddings(), list[Tensor]()

    def last_row_only(_: Any, given: tuple[Tensor]) -> Tensor:
        inputs.append(given[0])
        return given[0][:, -1:]

    with head.register_forward_pre_hook(last_row_only):
        theirs = _forward(model, prompt, answer).logits.float()
    targets = torch.from_numpy(answer.tokens[answer.own]).long().to(model.device)
    if len(inputs) != 1 or not torch.allclose(_logits(model, inputs[0][:, -1:]).float(), theirs, equal_nan=True):
        logits = _own_rows(_forward(model, prompt, answer).logits, answer)
        return chosen_logprobs(logits, targets, temperature, answer.kept)
    hidden, size, pieces = _own_rows(inputs[0], answer), max(1, LOGITS_IN_FP32 // theirs.shape[-1]), []
    for start in range(0, len(hidden), size):
        rows = slice(start, start + size)
        work = partial(_score, model, targets[rows], temperature, answer.kept and answer.kept[rows])
        last = start + size >= len(hidden)  # the backward pass begins with it, so its logits are kept
        pieces.append(work(hidden[rows]) if last else checkpoint(work, hidden[rows], use_reentrant=False))
    return torch.cat(pieces)


def _score(model: Any, targets: Tensor, temperature: float, kept: Kept, hidden: Tensor) -> Tensor:
    return chosen_logprobs(_logits(model, hidden), targets, temperature, kept)


def _logits(model: Any, hidden: Tensor) -> Tensor:
    """Applies the head, and then the scaling of Cohere's or Granite's models, or the cap of Gemma's."""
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


def _own_rows(output: Tensor, answer: Answer) -> Tensor:
    """Takes from [1, tokens, ...] the rows that predict the tokens that the model sampled."""
    return output[0, -len(answer.tokens) :][torch.from_numpy(answer.own).to(output.device)]
