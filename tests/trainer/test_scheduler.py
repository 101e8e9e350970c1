from hypothesis import given, settings
from hypothesis import strategies as st

from nibble.trainer.orchestrator.scheduler import Scheduler


def finish(scheduler, *groups):
    for group in groups:
        scheduler.finish(group)


def test_generation_runs_ahead_by_the_allowed_staleness_and_no_further_than_the_run_needs():
    scheduler = Scheduler(prompts=2, updates=4, max_staleness=2)
    assert [list(scheduler.admit(version)) for version in (0, 0, 1, 2)] == [[0, 1, 2, 3, 4, 5], [], [6, 7], []]


def test_synchronous_runs_generate_one_update_at_a_time():
    scheduler = Scheduler(prompts=2, updates=9, max_staleness=0)
    finish(scheduler, *scheduler.admit(0))
    assert scheduler.take() == [0, 1]
    assert (list(scheduler.admit(0)), list(scheduler.admit(1))) == ([], [2, 3])


def test_an_update_passes_a_straggler_until_its_deadline_and_then_waits_for_it():
    scheduler = Scheduler(prompts=2, updates=9, max_staleness=1)
    scheduler.admit(0)
    finish(scheduler, 1, 2, 3)
    assert scheduler.take() == [1, 2]
    finish(scheduler, *scheduler.admit(1))
    assert scheduler.take() is None
    finish(scheduler, 0)
    assert scheduler.take() == [0, 3]


def test_a_dropped_group_is_replaced():
    scheduler = Scheduler(prompts=2, updates=1, max_staleness=3)
    scheduler.admit(0)
    scheduler.drop(0)
    assert list(scheduler.admit(0)) == [2]


@settings(max_examples=400)
@given(st.integers(1, 4), st.integers(1, 8), st.integers(0, 4), st.randoms(use_true_random=False))
def test_in_any_order_of_events_the_run_ends_with_every_group_fresh_enough(prompts, updates, max_staleness, random):
    scheduler = Scheduler(prompts=prompts, updates=updates, max_staleness=max_staleness)
    born, flying, trained, dropped, engine_version = {}, [], [], [], 0
    while scheduler.taken < updates:
        for group in scheduler.admit(engine_version):
            born[group] = engine_version
            flying.append(group)
        stuck = not flying and engine_version == scheduler.taken
        if (stuck or random.random() < 0.5) and (batch := scheduler.take()):
            assert len(batch) == prompts
            assert max(scheduler.taken - 1 - born[group] for group in batch) <= max_staleness
            trained += batch
            continue
        assert not stuck
        if engine_version < scheduler.taken and (not flying or random.random() < 0.5):
            engine_version += 1
        elif len(dropped) < 10 and random.random() < 0.2:
            dropped.append(flying.pop())
            scheduler.drop(dropped[-1])
        else:  # mostly the youngest, so that old groups straggle
            scheduler.finish(flying.pop(-1 if random.random() < 0.7 else random.randrange(len(flying))))
    assert sorted(trained + dropped) == list(born)
