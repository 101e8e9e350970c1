"""Estimates how much GPU spend an early alarm avoids."""

import math
import numbers

from nibble.core.errors import ConfigError


def savings(
    gpus: float, rate: float, hours_without_alarm: float, hours_to_alarm: float, recovery_hours: float = 0.0
) -> float:
    """Returns the spend that an alarm avoids, in the currency of `rate`, which is the price of one GPU for an hour.

    `hours_without_alarm` and `hours_to_alarm` are how long a fault goes unnoticed without the alarm and with it. The
    hours saved are their difference less `recovery_hours`, and never below 0. Raises ConfigError if any argument is
    negative or not a finite number.
    """
    given = {
        "gpus": gpus,
        "rate": rate,
        "hours_without_alarm": hours_without_alarm,
        "hours_to_alarm": hours_to_alarm,
        "recovery_hours": recovery_hours,
    }
    if problems := [
        f"{name}: got {value!r}; it must be a number from 0 up"
        for name, value in given.items()
        if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf
    ]:
        raise ConfigError(problems)
    return float(gpus * rate * max(0.0, hours_without_alarm - hours_to_alarm - recovery_hours))
