"""The rules for warnings that a run has stopped exploring or has nothing to learn from: `entropy` and `no_signal`."""

from statistics import median

from nibble.detect.health import metrics as m
from nibble.detect.health.series import Series, Share, mean
from nibble.detect.health.trends import Finding, Trends

_START, _NOW = 3, 5  # values whose median is the entropy at the start, and now
_STRETCH = 10  # steps over which rewards are averaged
# Entropy falls to an eighth or less in healthy runs, so the smaller the fall, the more else must be wrong.
_FALLEN, _FALLEN_FAR, _GONE = 1 / 3, 1 / 8, 1 / 20
_EXPLODED, _EXPLODED_BY = 3.0, 0.7  # a factor, and nats
_LOW, _HIGH = 0.5, 0.75  # levels of reward, from 0 for a bad answer to 1 for a good one
_NO_GAIN = 0.05  # of the rewards' range

_NEARLY_ALL = 0.95
_TIES_Z, _TIES_LEAST = 3.5, 0.88  # the share of tied groups must be this many standard errors above this share
_FEWEST_STEPS, _MOST_STEPS = 5, 100  # in which groups must tie
_ONCE_HIGHER = 0.1  # a level of reward at some step, which shows that the prompts were not always too hard


def entropy(trends: Trends) -> Finding | None:
    """Finds entropy that has collapsed while learning has stopped, or exploded while the reward has not risen."""
    series = trends.best(m.ENTROPY)
    if series is None or len(series) < _START + _NOW:
        return None
    return _collapse(trends, series) or _explosion(trends, series)


def no_signal(trends: Trends) -> Finding | None:
    """Finds that nearly every group's answers get the same reward, and says whether it is high or low."""
    series = trends.best(m.TIES)
    if series is None or (ties := _ties(series, _NEARLY_ALL, _TIES_Z, _TIES_LEAST)) is None:
        return None
    reward = trends.best(m.REWARD)
    rewards = reward.during(ties.steps) if reward else ()
    level = trends.reward_level(mean(rewards)) if rewards else _LOW
    if level > _HIGH:
        advice = "The prompts are too easy, or the reward passes anything: use harder prompts, or stop here"
    elif level < 1 - _HIGH:
        too_hard = (
            "prompts are too hard, or the reward fails everything: check it on a right answer, then add easier "
            "prompts or partial credit"
        )
        advice = f"The {too_hard}"
        earlier = range(ties.steps.start - _MOST_STEPS, ties.steps.start)
        if reward and (best := reward.highest(earlier)) and trends.reward_level(best[1]) >= _ONCE_HIGHER:
            back = "start again" if best[0] == reward.steps[0] else f"go back to before step {best[0]}"
            advice = (
                f"The mean reward was {best[1]:.3g} at step {best[0]}, so read some answers: if an update has ruined "
                f"the model, {back} with a lower learning rate. Otherwise, the {too_hard}"
            )
    else:
        advice = (
            "Each prompt always gets the same score: check that the reward reads the answer, then raise the "
            "temperature or drop the prompts that tie"
        )
    at = f", at a mean reward of {mean(rewards):.3g}" if rewards else ""
    return Finding(
        series.since(lambda value: value >= 0.9),
        f"in {ties.value:.0%} of the groups of steps {ties.steps[0]} to {ties.steps[-1]} all answers tied{at}, so "
        f"there is little to learn from. {advice}",
        trends.examples(m.TIED),
    )


def too_few_groups(trends: Trends) -> str | None:
    """Returns why `no_signal` could not be found even if every group had tied, or None if it could."""
    series = trends.best(m.TIES)
    enough = series and series.share(_MOST_STEPS)._replace(value=1.0).at_least(_TIES_Z) >= _TIES_LEAST
    return None if enough else "it needs about 90 groups"


def _ties(series: Series | None, share: float, z: float, least: float) -> Share | None:
    """Returns the fewest latest steps in which `share` of the groups tied, and `least` did with `z` errors to spare."""
    if series is None or len(series) < _FEWEST_STEPS or mean(series.values[-_FEWEST_STEPS:]) < least:
        return None
    pooled = (series.share(count) for count in (_FEWEST_STEPS, 8, 12, 18, 24, 50, _MOST_STEPS))
    return next((ties for ties in pooled if ties.value >= share and ties.at_least(z) >= least), None)


def _collapse(trends: Trends, series: Series) -> Finding | None:
    start, now = median(series.values[:_START]), median(series.values[-_NOW:])
    if start <= 0 or not 0 <= now <= _FALLEN * start:
        return None
    count = min(_STRETCH, len(series) // 2)
    latest = series.last_steps(count)
    overall = trends.reward_change(series.first_steps(count // 2 + 1), latest)
    if overall is None or trends.reward_level(overall.after) > _HIGH:
        return None
    tied = trends.best(m.TIES)
    ties = _ties(tied, 0.9, 3.5, 0.85)
    if ties is None:
        no_gain = _NO_GAIN * trends.reward_span()
        # A middling reward is a sign only if next to no entropy is left.
        if trends.reward_level(overall.after + overall.error) > _LOW and now > _GONE * start:
            return None
        if overall.gain <= min(no_gain, 3 * overall.error):
            ties = _ties(tied, 0.9, 3.0, 0.7)
            stalled = ties is not None or now <= _FALLEN_FAR * start
        else:
            lately = trends.reward_change(range(series.last_steps(2 * count).start, latest.start), latest)
            stalled = now <= _GONE * start and lately is not None and lately.gain <= min(no_gain, lately.error)
        if not stalled:
            return None
    edge = min(start / 2, 3 * now + start / 50)
    return Finding(
        series.since(lambda value: value <= edge),
        f"entropy collapsed from {start:.3g} to {now:.3g}, while {overall}"
        f"{f' and {ties.value:.0%} of groups tie' if ties else ' and has stalled'}. The model has stopped exploring: "
        "go back to an earlier checkpoint, with a lower learning rate, a higher upper clip or an entropy bonus",
        trends.examples(m.TIED) if ties else (),
    )


def _explosion(trends: Trends, series: Series) -> Finding | None:
    for shift in map(series.shift, (25, 100)):
        if (
            shift is None
            or shift.before < 0
            or shift.after < max(_EXPLODED * shift.before, shift.before + _EXPLODED_BY)
        ):
            continue
        reward = trends.reward_change(shift.earlier, shift.latest)
        if reward is None or reward.gain <= min(_NO_GAIN * trends.reward_span(), 3 * reward.error):
            edge = shift.before + (shift.after - shift.before) / 4
            meanwhile = f", while {reward}" if reward else ""
            return Finding(
                series.since(edge.__lt__),
                f"entropy exploded from {shift.before:.3g} to {shift.after:.3g}{meanwhile}. "
                "Read some answers for gibberish, then lower the learning rate or any entropy bonus",
                trends.examples("long"),
            )
    return None
