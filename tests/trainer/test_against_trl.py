"""Each loss that TRL also has gives TRL's value and gradient."""

import pytest
import torch

from nibble.config.algorithms import with_preset
from nibble.config.settings import Settings
from nibble.trainer.learner.loss import policy_loss, token_weights

pytestmark = pytest.mark.slow

LENGTHS, LIMIT = [3, 8, 5, 1], 8
THEIRS = {
    "grpo": {"loss_type": "grpo", "beta": 0.1, "use_bias_correction_kl": False},
    "dr_grpo": {"loss_type": "dr_grpo"},
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    "cispo": {"loss_type": "cispo", "epsilon_high": 5.0},
}


@pytest.mark.parametrize("algorithm", THEIRS)
def test_the_loss_and_its_gradient_are_trls(algorithm, tiny, tmp_path):
    trl = pytest.importorskip("trl", reason="needs the bench extra")
    from datasets import Dataset

    shape = {"num_generations": 4, "per_device_train_batch_size": 4, "max_completion_length": LIMIT}
    config = trl.GRPOConfig(str(tmp_path), use_cpu=True, bf16=False, report_to="none", **shape, **THEIRS[algorithm])
    rows = Dataset.from_dict({"prompt": ["a"]})
    trainer = trl.GRPOTrainer(str(tiny), lambda completions, **_: [], args=config, train_dataset=rows)
    torch.manual_seed(0)
    mask = torch.arange(LIMIT) < torch.tensor(LENGTHS)[:, None]
    old, reference, advantages = torch.randn(4, LIMIT) - 5, torch.randn(4, LIMIT) - 5, torch.randn(4)
    now = (old + 1.2 * torch.randn(4, LIMIT)).requires_grad_()
    trainer._get_per_token_logps_and_entropies = lambda *_, **__: (now, torch.zeros(4, LIMIT), None)
    trainer.current_gradient_accumulation_steps = 1
    inputs = dict.fromkeys(("prompt_ids", "prompt_mask", "completion_ids", "completion_mask"), mask.long())
    inputs |= {"advantages": advantages, "old_per_token_logps": old, "ref_per_token_logps": reference}
    theirs = trainer._compute_loss(trainer.model, inputs | {"num_items_in_batch": mask.sum()})

    settings = with_preset(Settings(algorithm=algorithm, loss={"kl": config.beta})).loss
    weights = torch.tensor(token_weights(LENGTHS, settings.normalize, LIMIT))
    ours, sums = policy_loss(
        logprobs=now[mask],
        proximal=old[mask],
        sampled=old[mask],
        reference=reference[mask] if config.beta else None,
        advantages=advantages.repeat_interleave(torch.tensor(LENGTHS)),
        weights=weights.repeat_interleave(torch.tensor(LENGTHS)),
        settings=settings,
        lengths=LENGTHS,
    )
    assert 0 < sums["clip_fraction"] < sum(LENGTHS)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(ours, now), torch.autograd.grad(theirs, now))
