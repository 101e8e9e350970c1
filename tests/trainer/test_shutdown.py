from nibble.trainer.shutdown import Ended, Shutdown


def test_a_request_to_stop_does_not_hide_the_alarm_that_came_first():
    shutdown = Shutdown()
    shutdown.stop("an alarm", early=True)
    shutdown.ask_to_stop()
    assert shutdown.ending == Ended("stopped", "an alarm", early=True)


def test_a_failure_outranks_a_stop_before_or_after_it():
    shutdown = Shutdown()
    shutdown.ask_to_stop()
    shutdown.fail("the learner died")
    shutdown.ask_to_stop()
    assert shutdown.ending == Ended("failed", "the learner died")
