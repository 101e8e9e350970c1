"""Says which warnings a run's records allowed the monitor to look for, and what was missing for the others."""

from collections.abc import Iterable

from nibble.detect.health import metrics as m
from nibble.detect.health.signal_rules import too_few_groups
from nibble.detect.health.trends import Trends

_NO_TEXT = "the answers' text is withheld or was not logged"
_NOT_HELD_OUT = "evaluation prompts are in the training set too"


def coverage(trends: Trends, *, judged_hacking: bool, found_gap: bool) -> dict[str, str | None]:
    """Returns None for each kind of warning that could be looked for, and otherwise the reason why not."""

    def lacks(names: Iterable[str], steps: int, reason: str) -> str | None:
        most = max(map(len, trends.every(names)), default=0)
        return reason if not most else f"it needs {steps} steps" if most < steps else None

    no_reward, no_text = lacks(m.REWARD, 1, "no reward is logged"), lacks([m.LOOPING], 1, _NO_TEXT)
    ignored = "end tokens are ignored on purpose" if trends.limit.always_reached else None
    # Prompts that were trained on can hide a fall in accuracy, but a fall that shows in spite of them is real.
    trained_on = None if all(evaluation.held_out for evaluation in trends.evaluations) else _NOT_HELD_OUT
    too_few = "it needs two evaluations with the same prompts and threshold" if len(trends.evaluations) < 2 else None
    return {
        "entropy": lacks(m.ENTROPY, 8, "no entropy is logged"),
        "length": lacks(m.LENGTH, 9, "no lengths are logged") or no_reward,
        "truncation": ignored or lacks(m.TRUNCATION, 1, "no graded rollouts are logged"),
        "repetition": no_text,
        "no_signal": lacks(m.TIES, 5, "no group has two graded answers") or too_few_groups(trends),
        "mismatch": lacks(m.GAPS, 5, "no gap between sampler and learner is logged"),
        "diverging": lacks((*m.GRAD_NORM, *m.KL), 10, "no gradient norm or KL is logged") or no_reward,
        "eval_gap": None if found_gap else trained_on or too_few or no_reward,
        "hacking": no_text or (None if judged_hacking else "it needs more answers, to several prompts"),
    }
