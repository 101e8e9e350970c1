"""Writes reports and badges, and the pages that stand beside a published ledger."""

from collections.abc import Mapping
from pathlib import Path

from nibble.audit.report.badge import caveats, make_badge
from nibble.audit.report.data import load_report_data
from nibble.audit.report.page import TEMPLATES, asset, describe, render
from nibble.audit.report.summary import Assumptions, Report, build_report
from nibble.audit.stored_run import StoredRun
from nibble.core.errors import NibbleError
from nibble.core.ledger.layout import LEDGER


def report_page(runs: Mapping[str, StoredRun], assumptions: Assumptions) -> tuple[str, list[Report]]:
    described, reports = [], []
    for name, run in runs.items():
        with load_report_data(run, warnings=True) as found:
            reports.append(build_report(found, assumptions))
            described.append(describe(name, found, reports[-1], len(runs)))
    return render(described), reports


def write_beside(run: StoredRun, given: Path | None, name: str, text: str) -> Path:
    """In the run's folder unless told otherwise, and never in its ledger, which any stray file would break."""
    path = (given or (run._location.run_folder or Path.cwd()) / name).expanduser().absolute()
    path = path / name if path.is_dir() else path
    if path.resolve().is_relative_to(run._location.ledger.resolve()):
        raise NibbleError(f"{path} is inside the ledger, which would break it; choose another place with --out")
    try:
        if given is None and path.is_symlink():  # a stranger's folder must not choose what is overwritten
            path.unlink()
        path.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise NibbleError(f"cannot write {path}: {error.strerror}; choose another place with --out") from None
    return path


def add_pages(copy: StoredRun, name: str) -> None:
    """Made from the copy itself, so that they cannot show what it withholds."""
    with load_report_data(copy, warnings=True) as found:
        report = build_report(found, Assumptions())
        pages = {"report.html": render([describe(name, found, report, 1)])}
        verdict, listed = found.verdict, found.reader.listed()
    if verdict.sealed:
        pages["badge.svg"] = make_badge(verdict).svg
    pages["files.txt"] = "".join(f"{LEDGER}/{file}\n" for file in listed)
    index = TEMPLATES.get_template("index.html")
    pages["index.html"] = index.render(name=name, verdict=verdict, caveats=caveats(verdict), style=asset("style.css"))
    for file, text in pages.items():
        write_beside(copy, None, file, text)
