"""PPO's critic: a copy of the starting model, with a head that says what reward to expect at each token."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nibble.config.settings import Critic
from nibble.trainer.learner.advantages import gae
from nibble.trainer.learner.scoring import Item, hidden_for


class ValueModel(nn.Module):
    """It predicts the gap from an item's `baseline`. Starting at 0, it is a fair baseline from the first step."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.head = nn.Linear(model.get_output_embeddings().in_features, 1, device=model.device)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        model.set_output_embeddings(nn.Identity())
        self.body = model

    def forward(self, items: Sequence[Item], **options: Any) -> Tensor:
        """[the model's own tokens], each valued before it was sampled."""
        hidden = hidden_for(self.body, items, **options).float()
        unit = nn.functional.normalize(hidden, dim=-1) * hidden.shape[-1] ** 0.5  # whatever the model's scale
        return nn.functional.linear(unit, self.head.weight.float(), self.head.bias.float())[:, 0]


def targets(items: Sequence[Item], values: Tensor, settings: Critic) -> tuple[Tensor, Tensor]:
    """Advantages, and the returns that the critic is to learn. An item's `advantage` holds its reward."""
    pieces = values.detach().cpu().split([item.answer.length for item in items])
    each = [
        gae(piece.numpy(), item.advantage, settings.gamma, settings.lam)
        for item, piece in zip(items, pieces, strict=True)
    ]
    advantages = torch.from_numpy(np.concatenate(each)).to(values.device)
    return advantages, advantages + values.detach()
