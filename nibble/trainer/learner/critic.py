"""PPO's critic: a copy of the starting model, with a head that predicts the reward at each token."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nibble.config.settings import Critic
from nibble.trainer.learner.advantages import gae
from nibble.trainer.learner.scoring import Example, hidden_for


class ValueModel(nn.Module):
    """Predicts at each token how far the answer's reward will be from `Example.baseline`, a mean of rewards.

    The prediction starts at 0.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.head = nn.Linear(model.get_output_embeddings().in_features, 1, device=model.device)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        model.set_output_embeddings(nn.Identity())
        self.body = model

    def forward(self, items: Sequence[Example], **options: Any) -> Tensor:
        """Returns the prediction [tokens] at the position before each token that the model sampled."""
        hidden = hidden_for(self.body, items, **options).float()
        unit = nn.functional.normalize(hidden, dim=-1) * hidden.shape[-1] ** 0.5  # whatever the model's scale
        return nn.functional.linear(unit, self.head.weight.float(), self.head.bias.float())[:, 0]


def advantages_and_returns(items: Sequence[Example], values: Tensor, settings: Critic) -> tuple[Tensor, Tensor]:
    """Returns GAE advantages [tokens] for these answers, and the returns [tokens] that the critic is to learn.

    `values` has the critic's value at each token that the model sampled, answer after answer.
    """
    pieces = values.detach().cpu().split([item.answer.length for item in items])
    rewards = zip(pieces, (item.advantage for item in items), strict=True)  # under PPO, that field is the reward
    each = [gae(piece.numpy(), reward, settings.gamma, settings.lam) for piece, reward in rewards]
    advantages = torch.from_numpy(np.concatenate(each)).to(values.device)
    return advantages, advantages + values.detach()
