"""Samples the next token of each sequence from its logits."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nibble.trainer.messages import Floats, Ints
from nibble.trainer.models.hardware import to_device
from nibble.trainer.models.logprobs import rows_at_once, scaled_logits


class SampledToken(NamedTuple):
    token: int
    logprob: float  # under the distribution that it was drawn from; NaN when the logits were not finite
    kept: Ints | None  # with top_p below 1, the ids that the token was drawn from


def sample(logits: Tensor, uniforms: Floats, temperature: float, top_p: float) -> list[SampledToken]:
    """Samples one token for each row of `logits` [sequences, vocabulary], given a uniform random number for each.

    Each row's cumulative distribution is inverted at its own number, so a token depends on no other row. On the CPU
    this is also many times faster than `torch.multinomial`.
    """
    numbers = to_device(uniforms, logits.device)
    if logits.is_cuda and top_p == 1:
        from nibble.trainer.models import logit_kernels

        tokens, logprobs = logit_kernels.draw(logits, numbers, temperature).tolist()
        return [SampledToken(int(token), logprob, None) for token, logprob in zip(tokens, logprobs, strict=True)]
    size = rows_at_once(logits)
    pieces = zip(logits.split(size), numbers.split(size), strict=True)
    return [draw for piece, own in pieces for draw in _sample(piece, own, temperature, top_p)]


def _sample(logits: Tensor, uniforms: Tensor, temperature: float, top_p: float) -> list[SampledToken]:
    probabilities = scaled_logits(logits, temperature, None).softmax(-1)
    kept: list[Ints | None] = [None] * len(logits)
    if top_p < 1:
        ranked, order = probabilities.sort(descending=True)
        dropped = ranked.cumsum(-1) - ranked >= top_p  # the token that crosses top_p stays
        probabilities.scatter_(1, order, ranked.masked_fill_(dropped, 0))
        counts = (~dropped).sum(-1).tolist()
        ids = order[:, : max(counts)].int().cpu().numpy()
        kept = [np.array(row[:count]) for row, count in zip(ids, counts, strict=True)]
    cumulative = probabilities.cumsum(-1)
    total = cumulative[:, -1:]
    point = torch.minimum(uniforms[:, None] * total, total.nextafter(torch.zeros_like(total)))
    tokens = torch.searchsorted(cumulative, point, right=True).clamp_(max=logits.shape[1] - 1)
    chosen = probabilities.gather(1, tokens)
    # CUDA sums in parallel, so rounding can leave a step in `cumulative` at a token with no probability.
    if logits.is_cuda:
        tokens = torch.where(chosen > 0, tokens, probabilities.argmax(-1, keepdim=True))
        chosen = probabilities.gather(1, tokens)
    logprobs = (chosen / total).log_()
    return [SampledToken(*fields) for fields in zip(tokens[:, 0].tolist(), logprobs[:, 0].tolist(), kept, strict=True)]
