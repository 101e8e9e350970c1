"""Detects from a run's ledger that its environment or grader has broken. docs/monitor.md explains the rules."""

from nibble.detect.alarms import Alarm
from nibble.detect.detector import Detector
from nibble.detect.spend import savings

__all__ = ["Alarm", "Detector", "savings"]
