"""No reader of a live run fails, misses a record or repeats one, whenever a compaction happens."""

import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

import nibble
from nibble.audit.live.follow import Follower
from nibble.audit.view.search import find_words
from nibble.detect.alarm_reader import AlarmReader
from tests.core.ledger.samples import entry_types, go_on, merging, reader_of, write_steps
from tests.core.ledger.test_compaction_crashes import in_compactions

# Each of these prepares a reader, and returns a function that gives all the steps which that reader has seen.


def verifying(out, **options):
    def read():
        verdict = nibble.open(out).verify(**options)
        assert verdict.problems == []
        return list(range(verdict.rollouts // 2))

    return read


def verifying_since(out):
    (earlier := out / "earlier").write_bytes((out / "ledger" / "checkpoint").read_bytes())
    return verifying(out, since=earlier, deep=True)


def querying(out):
    run = nibble.open(out)
    query = "select step from rollouts where completion = 'SECRET-ANSWER-' || step and trained order by id"
    return lambda: run.sql(query)["step"].tolist()


def publishing(out, **options):
    run, numbers = nibble.open(out), itertools.count()
    return lambda: verifying(run.publish(out / str(next(numbers)), allow_open=True, **options).path, deep=True)()


def following(out):
    follower, steps = Follower(nibble.open(out)), []

    def read():
        steps.extend(row["step"] for row in follower.poll().steps if row.get("failed_rollouts") == 1)
        follower.recent_answer()
        return steps

    return read


def monitoring(out):
    monitor = AlarmReader(reader_of(out))

    def read():
        monitor.reader.advance()
        monitor.catch_up()
        [(_, session, _)] = monitor._sessions
        assert set(session.sizes[None].values()) <= {2}
        return sorted(session.updates)

    return read


def reporting(out):
    return lambda: list(range(nibble.open(out).report().rollouts // 2))


def searching(out):
    reader = reader_of(out)

    def read():
        reader.advance()
        return list(range(len(find_words(reader, "rollouts", "secret-answer", None))))

    return read


def slow(prepare, id):
    return pytest.param(prepare, id=id, marks=pytest.mark.slow)


READERS = [
    pytest.param(verifying, id="verify"),
    pytest.param(following, id="watch"),
    pytest.param(monitoring, id="monitor"),
    pytest.param(searching, id="search"),
    slow(verifying_since, "verify since"),
    slow(querying, "sql"),
    slow(publishing, "publish"),
    slow(lambda out: publishing(out, keep=[0]), "publish an excerpt"),
    slow(reporting, "report"),
]


@pytest.mark.parametrize("prepare", READERS)
def test_a_read_before_each_file_system_call_of_a_compaction(tmp_path, prepare):
    seen = []
    with in_compactions(lambda: seen.append(list(read()))), go_on(tmp_path) as rec:
        write_steps(rec, [0])
        read = prepare(tmp_path)
        write_steps(rec, [1])
    assert len(seen) > 45
    assert seen == [[0, 1]] * len(seen)


@pytest.mark.parametrize("prepare", READERS)
def test_a_compaction_before_each_file_that_a_reader_opens(tmp_path, prepare):
    for nth in itertools.count(1):
        out, calls, written = tmp_path / str(nth), itertools.count(1), []

        def interrupted(real, out=out, calls=calls, nth=nth, written=written):
            def call(path, *args, **kwargs):
                reading = threading.current_thread().name != "nibble-ledger"
                if reading and str(path).startswith(str(out / "ledger")) and next(calls) == nth:
                    write_steps(rec, [2])
                    written.append(2)
                return real(path, *args, **kwargs)

            return call

        with merging(2), go_on(out) as rec:
            write_steps(rec, [0])
            read = prepare(out)
            write_steps(rec, [1])
            with pytest.MonkeyPatch.context() as patch:
                for name in ("open", "scandir"):
                    patch.setattr(os, name, interrupted(getattr(os, name)))
                assert read() in ([0, 1], [0, 1, *written])
            if not written:
                break
            assert entry_types(out) == ["start", "compacted", "records"]
            assert read() == [0, 1, 2]
    assert nth > 5


@pytest.mark.slow
@pytest.mark.parametrize("prepare", READERS)
def test_a_reader_runs_beside_a_writer_that_never_waits(tmp_path, prepare):
    done = threading.Event()
    with merging(3), go_on(tmp_path) as rec, ThreadPoolExecutor(1) as threads:
        write_steps(rec, [0])
        read = prepare(tmp_path)
        writing = threads.submit(write_steps, rec, itertools.takewhile(lambda _: not done.is_set(), range(1, 60)))
        try:
            while not writing.done():
                steps = read()
                assert steps == list(range(len(steps)))
        finally:
            done.set()
        writing.result()
    assert read() == list(range(60))


def test_a_batch_from_before_a_reader_advanced_still_gives_its_own_rows(tmp_path):
    with merging(2), go_on(tmp_path) as rec:
        write_steps(rec, [0])
        rec.event("note", message="no rollout")
        rec.flush()
        reader = reader_of(tmp_path)
        held = [(stored, facts := reader.facts(stored), reader.text(stored.batch, facts)) for stored in reader.batches]
    for _ in range(2):
        for stored, facts, text in held:
            assert reader.facts(stored).to_pylist() == facts.to_pylist()
            assert reader.text(stored.batch, facts).to_pylist() == text.to_pylist()
        reader.advance()
    assert entry_types(tmp_path) == ["start", "compacted", "seal"]


def test_a_step_that_two_ranks_ended_in_one_merged_batch_keeps_its_summary(tmp_path):
    with merging(9), go_on(tmp_path, world_size=2) as first, go_on(tmp_path, world_size=2, rank=1) as second:
        write_steps(first, [0])
        write_steps(second, [0])
        second.log(step=0, reward=0.0)  # too late to count, as it is for someone who watches the run live
        second.flush()
    [step] = Follower(nibble.open(tmp_path)).poll().steps
    assert step.get("reward") == 1.0
    assert step.get("failed_rollouts") == 2


def test_threads_search_batches_that_have_since_been_merged(tmp_path, monkeypatch):
    monkeypatch.setattr(pa, "cpu_count", lambda: 8)
    readers = []
    with merging(8), go_on(tmp_path) as rec:
        for step in range(40):
            write_steps(rec, [step])
            readers.append(reader_of(tmp_path))
    assert [len(find_words(reader, "rollouts", "secret-answer", None)) for reader in readers] == list(range(1, 41))
