"""The rules for warnings that training is making the model worse: `mismatch`, `diverging` and `eval_gap`."""

import math
from collections.abc import Iterator, Sequence
from statistics import NormalDist, median

from nibble.detect.health import metrics as m
from nibble.detect.health.series import Series, mean, noise
from nibble.detect.health.trends import Evaluation, Finding, Trends

_NOW = 5  # values that stand for the present, or the start

_SPIKE = 5.0  # times the median of the values before
_SMALL_KL = 0.02  # KL starts at 0, so below this a multiple means nothing
_AFTERMATH = 30  # values after a spike in which a fall of the reward is put down to it
_BASELINE = 20
_FALL, _CLEAR = 0.15, 5.0  # the least fall: as a share of the rewards' range, and in standard errors

_FALSE_GAPS = 0.002  # the chance of a fall that is only noise, shared among all pairs of evaluations
_LEAST_DROP = 0.04  # in accuracy; checkpoints differ by less than this for no lasting reason
_POOLED = 3  # the most neighbouring evaluations that are averaged
_EVALUATIONS = 100  # how many are looked back on


def mismatch(trends: Trends) -> Finding | None:
    """Finds that the sampler's probabilities have moved away from the learner's."""
    for series in trends.every(m.GAPS):
        start, now, gap = median(series.values[:_NOW]), median(series.values[-_NOW:]), m.GAPS[series.name]
        if len(series) >= _NOW and now > (edge := max(gap.fault, gap.growth * start)):
            change = f"grew from {start:.2g} to" if now > 1.5 * start else "is"
            return Finding(
                series.since(edge.__lt__),
                f"the sampler and the learner disagree: {series.name} {change} {now:.2g}, and over {gap.fault} is a "
                "fault. Check that the sampler gets each update's weights, and that both use the same precision",
            )
    return None


def diverging(trends: Trends) -> Finding | None:
    """Finds a spike in the gradient's norm or the KL, after which the reward has fallen, or no finite norm at all."""
    for series in trends.every(m.GRAD_NORM):
        if len(series) >= _NOW and not any(map(math.isfinite, series.values[-_NOW:])):
            return Finding(
                series.since(lambda value: not math.isfinite(value)),
                f"{series.name} has not been finite for {_NOW} updates, so they were skipped or have ruined the "
                "weights. Go back to a checkpoint from before them, with a lower learning rate or a wider float type",
            )
    reward = trends.best(m.REWARD)
    if reward is None or len(reward) < 2 * _NOW:
        return None
    past = reward.values[-_AFTERMATH - _BASELINE : -_NOW]
    if mean(reward.values[-_NOW:]) > max(mean(past[:_BASELINE]), mean(past[-_NOW:])) - noise(past):
        return None  # nearly every step ends here, before the costlier search for spikes
    spikes = (spike for series in trends.every((*m.GRAD_NORM, *m.KL)) for spike in _spikes(series))
    for step, name, usual, value in sorted(spikes):
        before = reward.during(range(reward.last_steps(_AFTERMATH + _BASELINE).start, step))[-_BASELINE:]
        later = reward.during(range(step, reward.steps[-1] + 1))
        after = later[-max(_NOW, len(later) // 2) :]
        if len(before) < _NOW or len(after) < _NOW:
            continue
        error = max(noise(before), noise(before, later)) * math.sqrt(1 / len(before) + 1 / len(after))
        if mean(before) - mean(after) > max(_CLEAR * error, _FALL * trends.reward_span()):
            spiked = f"spiked from {usual:.3g} to {value:.3g}" if math.isfinite(value) else "was not finite"
            return Finding(
                step,
                f"{name} {spiked} at step {step}, and then the mean reward fell from {mean(before):.3g} to "
                f"{mean(after):.3g}. Go back to a checkpoint from before it, with a lower learning rate or tighter "
                "gradient clipping",
            )
    return None


def eval_gap(trends: Trends) -> Finding | None:
    """Finds held-out accuracy that has fallen by more than its intervals explain, while the training reward rose."""
    evaluations, reward = trends.evaluations[-_EVALUATIONS:], trends.best(m.REWARD)
    if len(evaluations) < 2 or reward is None:
        return None
    z = -NormalDist().inv_cdf(_FALSE_GAPS / math.comb(len(evaluations), 2))
    for count in range(1, min(_POOLED, len(evaluations) - 1) + 1):
        now, earlier = _pooled(evaluations[-count:]), evaluations[:-count]
        if max(then.accuracy for then in earlier) - now.accuracy <= max(_LEAST_DROP, z * now.error):
            continue  # nearly every evaluation ends here, before the costlier comparisons
        stretches = (earlier[max(0, end - size) : end] for end in range(1, len(earlier) + 1) for size in (1, _POOLED))
        fallen = [
            then
            for then in map(_pooled, stretches)
            if then.accuracy - now.accuracy > max(_LEAST_DROP, z * math.hypot(then.error, now.error))
        ]
        if not fallen:
            continue
        best = max(fallen, key=lambda then: (then.accuracy - then.error, then.step))
        split = max(best.step, reward.first_steps(3)[-1]) + 1
        latest = range(max(split, now.step - _BASELINE // 2 + 1), now.step + 1)
        change = trends.reward_change(range(split - _BASELINE, split), latest)
        if change is not None and change.gain > change.error:
            edge = best.accuracy - (best.accuracy - now.accuracy) / 3
            last_good = max(then.step for then in earlier if then.accuracy >= edge)
            name = "held-out accuracy" if all(each.held_out for each in evaluations) else "evaluation accuracy"
            return Finding(
                next(evaluation.step for evaluation in evaluations if evaluation.step > last_good),
                f"{name} fell from {best.accuracy:.1%} at step {best.step} to {now.accuracy:.1%}, by more "
                f"than its intervals explain, while {change}. The model is overfitting or exploiting the reward: read "
                f"some well-rewarded answers, and prefer a checkpoint from about step {best.step}",
            )
    return None


def _spikes(series: Series) -> Iterator[tuple[int, str, float, float]]:
    """Yields the step, the metric's name, its usual value and its value, for each recent spike."""
    for place in range(max(_NOW, len(series) - _AFTERMATH), len(series)):
        # An update in which every group ties has no gradient, and says nothing of its usual size.
        earlier = [value for value in series.values[max(0, place - _BASELINE) : place] if 0 < value < math.inf]
        value = series.values[place]
        if len(earlier) >= 3 and value >= _SPIKE * median(earlier) and (series.name not in m.KL or value > _SMALL_KL):
            yield series.steps[place], series.name, median(earlier), value


def _pooled(evaluations: Sequence[Evaluation]) -> Evaluation:
    """Returns the mean of these evaluations, under the last one's step."""
    error = math.hypot(*(evaluation.error for evaluation in evaluations)) / len(evaluations)
    return Evaluation(evaluations[-1].step, mean([evaluation.accuracy for evaluation in evaluations]), error)
