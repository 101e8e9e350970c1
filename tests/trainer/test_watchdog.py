from nibble.trainer.orchestrator.watchdog import Watchdog


def first_alarm(watchdog, limits, seconds):
    return next(((now, late) for now in seconds if (late := watchdog.overdue(now, limits))), None)


def test_silence_counts_from_when_a_worker_was_given_work():
    watchdog = Watchdog(0)
    assert first_alarm(watchdog, {}, range(1, 100)) is None
    assert first_alarm(watchdog, {0: 10, 1: 50}, range(100, 200)) == (111, [0])


def test_progress_starts_the_count_again():
    watchdog = Watchdog(0)
    assert first_alarm(watchdog, {0: 10}, range(9)) is None
    watchdog.heard(0)
    assert first_alarm(watchdog, {0: 10}, range(9, 100)) == (20, [0])


def test_time_in_which_the_orchestrator_did_not_run_is_not_held_against_a_worker():
    assert first_alarm(Watchdog(0), {0: 10}, [1, 2, 5000, 5001]) is None
