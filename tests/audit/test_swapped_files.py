"""Someone who can write to a run's folder swaps files after nibble has checked them, and before it uses them."""

import json
import shutil

import pytest

import nibble
from nibble.audit import stored_run
from nibble.core import keys
from nibble.core.ledger import reader
from nibble.core.ledger.notes import SigningKey
from tests.audit import runs
from tests.cli.test_reading import command
from tests.core.ledger.forge import Forger
from tests.core.ledger.samples import go_on, small_run, write_steps


@pytest.fixture
def out(tmp_path):
    return small_run(tmp_path / "run")


@pytest.fixture
def after_verification(monkeypatch):
    """Gives a function that arranges for `swap` to be called once, just after the next whole run is verified."""

    def arrange(swap):
        inspect, pending = stored_run.inspect, [swap]

        def inspect_then_swap(*args, **kwargs):
            found = inspect(*args, **kwargs)
            while pending:
                pending.pop()()
            return found

        monkeypatch.setattr(stored_run, "inspect", inspect_then_swap)

    return arrange


def replace_ledger(out, other):
    shutil.rmtree(out / "ledger")
    shutil.copytree(other / "ledger", out / "ledger")


def test_the_key_that_is_reported_is_the_key_that_checked_the_signature(out, monkeypatch):
    lab, impostor = keys.signing_key(), SigningKey.generate("impostor")
    forger, first = Forger(out), out / "ledger/entries/000000000.json"
    forger.sign(impostor)  # the entries still name the lab's key
    named_lab = first.read_bytes()
    first.write_bytes(named_lab.replace(str(lab.public).encode(), str(impostor.public).encode()))
    read_file = reader.read_file

    def read_then_swap(path, name, limit):
        data = read_file(path, name, limit)
        if path == first:
            first.write_bytes(named_lab)
        return data

    monkeypatch.setattr(reader, "read_file", read_then_swap)
    assert not nibble.open(out).verify(str(lab.public)).intact


@pytest.mark.parametrize("part", ["facts", "text"])
def test_a_query_refuses_a_file_that_changed_after_it_was_verified(out, part, after_verification):
    first, second = (out / f"ledger/{part}/{entry['batch'][part]}.parquet" for entry in Forger(out).entries[1:3])
    after_verification(lambda: shutil.copy(second, first))
    with pytest.raises(nibble.LedgerError, match=f"{first.name}: was changed"):
        nibble.open(out).sql("from rollouts")


def test_an_export_has_the_signed_rows_even_if_files_change_while_the_query_runs(out, tmp_path, monkeypatch):
    from nibble.audit.query import export

    first, second = (out / f"ledger/text/{entry['batch']['text']}.parquet" for entry in Forger(out).entries[1:3])
    save = export.save

    def swap_then_save(result, path):
        shutil.copy(second, first)
        save(result, path)

    monkeypatch.setattr(export, "save", swap_then_save)
    command("sql", out, "select completion from rollouts where reward = 1", "--output", tmp_path / "rows.json")
    answers = [row["completion"] for row in json.loads((tmp_path / "rows.json").read_text())]
    assert answers == ["SECRET-ANSWER-0", "SECRET-ANSWER-1"]


def test_publish_copies_the_disclosure_that_it_verified(out, tmp_path, after_verification):
    withheld = nibble.open(out).publish(tmp_path / "withheld", withhold_text=True).path
    verified = (withheld / "ledger/disclosure.json").read_bytes()
    after_verification(lambda: (withheld / "ledger/disclosure.json").write_text("{}"))
    copy = nibble.open(withheld).publish(tmp_path / "copy").path
    assert (copy / "ledger/disclosure.json").read_bytes() == verified


def test_a_report_shows_the_settings_of_the_run_that_it_verified(tmp_path, after_verification):
    out = runs.sums(tmp_path / "run", steps=1).path
    with nibble.record(tmp_path / "other", config={"model": "swapped-in"}, monitor=False):
        pass
    # The first run's data files stay, so that only the history differs.
    after_verification(lambda: shutil.copytree(tmp_path / "other/ledger", out / "ledger", dirs_exist_ok=True))
    assert "swapped-in" not in nibble.open(out).write_report().read_text()


def test_the_monitor_does_not_replay_another_run_than_it_verified(tmp_path, after_verification):
    broken, healthy = runs.sums(tmp_path / "run", steps=4, broken_from=1), runs.empty(tmp_path / "healthy")
    after_verification(lambda: replace_ledger(broken.path, healthy.path))
    assert command("monitor", broken.path, "--check").exit_code == 1


@pytest.mark.parametrize(
    "use",
    [
        pytest.param(lambda run: run.sql("from rollouts"), id="sql"),
        pytest.param(lambda run: run.config, id="config"),
        pytest.param(lambda run: run.report(), id="report"),
        pytest.param(lambda run: run.watch(), id="watch"),
        pytest.param(lambda run: run.publish(run.path.with_name("copy")), id="publish"),
    ],
)
def test_a_run_that_passed_under_a_key_cannot_be_replaced_by_another(out, tmp_path, use):
    run = nibble.open(out)
    assert run.verify(str(keys.signing_key().public)).ok
    keys.make_key(tmp_path / "impostor.key", "impostor")
    replace_ledger(out, small_run(tmp_path / "other", key=tmp_path / "impostor.key"))
    with pytest.raises(nibble.LedgerError, match="no longer holds the run"):
        use(run)


def test_a_run_that_was_verified_may_still_grow(tmp_path):
    run = nibble.open(small_run(tmp_path / "run", status="stopped"))
    assert run.verify().ok
    with go_on(run.path) as rec:
        write_steps(rec, [2])
    assert run.sql("select step from steps")["step"].tolist() == [0, 1, 2]
