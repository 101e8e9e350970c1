"""Lists the names under which nibble, TRL, verl and prime-rl log the metrics that the warnings use."""

from typing import NamedTuple


class Gap(NamedTuple):
    """When a measure of the disagreement between sampler and learner counts as a fault."""

    fault: float  # it must be above this
    growth: float  # and this many times what it was at the start


# Names with a space at the front are computed from the rollouts. Where several have data, the earliest is preferred.
MEAN_REWARD, LOWEST, HIGHEST = " reward", " lowest reward", " highest reward"
TOKENS, CHARACTERS, SURPRISE = " tokens", " characters", " surprise"
CUT_OFF, FULL_MARKS, LOOPING, TIED = " cut off", " cut off with full marks", " looping", " tied"

REWARD = (MEAN_REWARD, "reward", "critic/score/mean", "critic/rewards/mean", "reward/all/mean", "reward/mean")
ENTROPY = ("entropy", "actor/entropy", "actor/entropy_loss", "entropy/all/mean", "policy/entropy_avg", SURPRISE)
LENGTH = (
    *("answer_tokens", "completions/mean_length", "completion_length", "response_length/mean"),
    *("train/agg/all/num_output_tokens/mean", "seq_len/all/mean", TOKENS, CHARACTERS),
)
TRUNCATION = ("completions/clipped_ratio", "response_length/clip_ratio", "is_truncated/all/mean", CUT_OFF)
TIES = ("frac_reward_zero_std", TIED)
GRAD_NORM = ("grad_norm", "actor/grad_norm", "optim/grad_norm")
KL = ("kl", "actor/kl_loss", "actor/reward_kl_penalty", "critic/kl", "objective/kl", "actor/ppo_kl")

# nibble's `logprob_drift` is left out: it includes the updates made since an answer was sampled, which is no fault.
GAPS = {
    "training/rollout_probs_diff_mean": Gap(0.01, 0.0),  # verl's FAQ calls this a fault at any time
    "logprob_gap": Gap(0.05, 3.0),  # bf16 rounding stays under 0.05
    "sampling/sampling_logp_difference/mean": Gap(0.05, 2.0),
    "mismatch_kl/all/mean": Gap(0.01, 3.0),
    "rollout_corr/kl": Gap(0.01, 3.0),
}

LOGGED = tuple(
    name for name in (*REWARD, *ENTROPY, *LENGTH, *TRUNCATION, *TIES, *GRAD_NORM, *KL, *GAPS) if name[0] != " "
)
EVALUATION = ("accuracy", "accuracy_low", "accuracy_high", "samples", "in_training")

LARGEST = 1e100  # values are clipped to this, so that their squares and sums stay finite
