"""Copies of a run for strangers."""

import io
import tarfile
import zipfile

import pyarrow.parquet as pq
import pytest

import nibble
from nibble.core import keys
from tests.core.ledger.samples import column, rows, small_run

FACTS = "select id, step, outcome, reward, advantage, trained, error_class, turns from rollouts"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return nibble.open(small_run(tmp_path_factory.mktemp("published") / "run"))


def everything_in(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    decoded = [
        str([(name, pq.read_table(path, read_dictionary=[name])[name].chunks) for name in pq.read_schema(path).names])
        for path in files
        if path.suffix == ".parquet"
    ]
    return "".join(decoded + [path.read_text(errors="replace") for path in files])


@pytest.mark.parametrize("name", ["folder", "a.zip", "a.tar", "a.tar.gz"])
def test_a_copy_verifies_and_answers_as_the_run_does(run, tmp_path, name):
    published = run.publish(tmp_path / name)
    assert nibble.open(tmp_path / name).verify(published.signer, since=run, deep=True).ok
    assert rows(tmp_path / name, "from rollouts") == rows(run.path, "from rollouts")
    with pytest.raises(nibble.LedgerError, match="never overwritten"):
        run.publish(tmp_path / name)


def test_withholding_leaves_out_all_text_and_no_fact(run, tmp_path):
    run.publish(tmp_path / "whole")
    run.publish(tmp_path / "copy", withhold_text=True)
    for kind in ("PROMPT", "ANSWER", "REFERENCE", "ERROR", "NOTE", "REASON", "SOURCE"):
        assert f"SECRET-{kind}" in everything_in(tmp_path / "whole")
    assert "SECRET" not in everything_in(tmp_path / "copy")
    verdict = nibble.open(tmp_path / "copy").verify()
    assert (verdict.ok, verdict.withheld, verdict.root) == (True, True, run.verify().root)
    assert rows(tmp_path / "copy", FACTS) == rows(run.path, FACTS)


def test_chosen_rollouts_are_shown_and_their_neighbours_are_not(run, tmp_path):
    [chosen] = column(run.path, "select id from rollouts where completion = 'SECRET-ANSWER-1'")
    assert run.publish(tmp_path / "copy", keep=[chosen]).kept == 1
    assert nibble.open(tmp_path / "copy").verify().ok
    assert column(tmp_path / "copy", "select completion from rollouts where prompt is not null") == ["SECRET-ANSWER-1"]
    assert not any(f"SECRET-{kind}" in everything_in(tmp_path / "copy") for kind in ("OTHER", "ANSWER-0"))
    with pytest.raises(nibble.LedgerError, match="no rollout has the id 999"):
        run.publish(tmp_path / "other", keep=[999])


def test_anyone_can_pass_a_copy_on_but_only_the_signer_can_withhold(run, tmp_path, monkeypatch):
    run.publish(tmp_path / "copy", withhold_text=True)
    keys.make_key(tmp_path / "stranger.key")
    monkeypatch.setenv("NIBBLE_KEY_FILE", str(tmp_path / "stranger.key"))
    nibble.open(tmp_path / "copy").publish(tmp_path / "again.zip")
    assert nibble.open(tmp_path / "again.zip").verify().ok
    with pytest.raises(nibble.LedgerError, match="needs the key that signed the run"):
        run.publish(tmp_path / "other", withhold_text=True)
    assert not (tmp_path / "other").exists()


def test_secrets_are_warned_of_by_place_before_the_copy_appears(tmp_path):
    token = "ghp_" + "a1B2c3" * 6
    with nibble.record(tmp_path / "run") as rec:
        number = rec.log(step=0, completion=f"export TOKEN={token}", reward=0.0)
    run, told = nibble.open(tmp_path / "run"), []
    run.publish(tmp_path / "copy", warn=lambda text: told.append((text, (tmp_path / "copy").exists())))
    [(text, existed)] = told
    assert (f"the completion of record {number}" in text, token in text, existed) == (True, False, False)
    assert run.publish(tmp_path / "quiet", withhold_text=True).warnings == []


def test_an_open_run_is_published_only_when_asked(tmp_path):
    with nibble.record(tmp_path / "run") as rec:
        rec.log(step=0, reward=1.0)
        rec.flush()
        with pytest.raises(nibble.LedgerError, match="--allow-open"):
            nibble.open(tmp_path / "run").publish(tmp_path / "early")
        nibble.open(tmp_path / "run").publish(tmp_path / "early", allow_open=True)
    early = nibble.open(tmp_path / "early").verify()
    assert (early.intact, early.sealed, early.rollouts) == (True, False, 1)
    assert nibble.open(tmp_path / "run").verify(since=tmp_path / "early").ok


@pytest.mark.parametrize("member", ["../escaped", "ledger/../../escaped", "ledger/checkpoint", "link"])
def test_an_archive_with_a_path_out_a_repeat_or_a_link_fails(run, tmp_path, member):
    run.publish(tmp_path / "a.tar")
    with tarfile.open(tmp_path / "a.tar", "a") as archive:
        info = tarfile.TarInfo("ledger/link" if member == "link" else member)
        if member == "link":
            info.type, info.linkname = tarfile.SYMTYPE, "checkpoint"
        archive.addfile(info, io.BytesIO())
    [problem] = nibble.open(tmp_path / "a.tar").verify().problems
    assert member in problem


def test_a_cut_archive_fails_and_one_zipped_by_hand_passes(run, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for path in (run.path / "ledger").rglob("*"):
            archive.write(path, path.relative_to(run.path))
    assert nibble.open(tmp_path / "a.zip").verify().ok
    (tmp_path / "cut.zip").write_bytes((tmp_path / "a.zip").read_bytes()[:-200])
    assert "cut.zip" in nibble.open(tmp_path / "cut.zip").verify().problems[0]
