"""A run, as a reader has it: finished or live, one's own or a stranger's."""

import itertools
import json
import os
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nibble.audit.location import Location
from nibble.audit.verify.verdict import Verdict, periods, verify
from nibble.core import keys
from nibble.core.errors import LedgerError
from nibble.core.fingerprint import Fingerprint
from nibble.core.ledger import disk, layout
from nibble.core.ledger.inspection import Inspection, OnBatch, inspect
from nibble.core.ledger.layout import DamageError
from nibble.core.ledger.readback import seal_reason
from nibble.core.ledger.reader import Reader
from nibble.core.records import whole_number
from nibble.core.terminal import one_line

if TYPE_CHECKING:
    import pandas as pd

    from nibble.audit.publish import Published
    from nibble.audit.report.summary import Report

RunPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Fingerprints:
    """The settings and code of a stretch of a run. `first_step` is None until it has one."""

    config: Fingerprint
    env_digest: str
    env: Fingerprint | None  # None in a copy that withholds it
    env_partial: bool
    first_step: int | None


class Run:
    """Every answer is as of the newest commit, so the same object can be asked again while a run goes on."""

    def __init__(self, path: RunPath) -> None:
        self.path = Path(path).expanduser().absolute()
        self._location = Location(self.path)
        self._mutex = threading.RLock()
        self._reader: Reader | None = None
        self._inspections: dict[bool, Inspection] = {}  # the last, by whether it was deep

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.path)!r})"

    @property
    def id(self) -> str:
        return self._latest().history.start.run

    @property
    def status(self) -> str:
        """`open` until the run is sealed, then `finished`, `stopped` or `failed`."""
        seal = self._latest().history.seal
        return seal.status if seal else "open"

    @property
    def reason(self) -> str | None:
        """Why the run ended, if its seal says."""
        with self._mutex:
            return seal_reason(self._latest())

    @property
    def started(self) -> datetime:
        return datetime.fromisoformat(self._latest().history.start.time)

    @property
    def config(self) -> dict[str, Any]:
        """The settings that the run has now, as its config fingerprint holds them."""
        reader = self._latest()
        name = reader.history.sessions[-1].opening.config.file
        try:
            return dict(json.loads(reader.data(name))["settings"])
        except (ValueError, TypeError, KeyError, RecursionError):
            raise DamageError(name, "is not a manifest of settings") from None

    @property
    def checkpoint(self) -> Path | None:
        """The folder of the newest checkpoint that nibble saved, which `from_pretrained` loads. A copy has none."""
        folder = self._location.run_folder
        return folder and max((folder / "checkpoints").glob("step-*"), default=None)

    def fingerprints(self) -> list[Fingerprints]:
        """One item, and one more for each resume that changed the settings or the code."""
        reader = self._latest()
        refs = {
            ref.digest: ref
            for session in reader.history.sessions
            for ref in (session.opening.config, session.opening.env)
        }

        def load(digest: str) -> Fingerprint:
            return Fingerprint(reader.data(refs[digest].file), refs[digest].partial)

        return [
            Fingerprints(
                config=load(period.config),
                env_digest=period.env,
                env=None if layout.fingerprint_file(period.env) in reader.withheld else load(period.env),
                env_partial=refs[period.env].partial,
                first_step=period.first_step,
            )
            for period in periods(reader.history)
        ]

    def verify(
        self,
        key: keys.KeyFile | None = None,
        *,
        since: "RunPath | Run | None" = None,
        deep: bool = False,
        checkpoints: bool = False,
        progress: OnBatch | None = None,
    ) -> Verdict:
        """Checks every file. A damaged run gives a verdict with problems, not an exception.

        Args:
            key: The public key that must have signed, or a file that holds it.
            since: An earlier copy, or its `checkpoint` file, that this run must extend.
            deep: Also decode all text, and check it against the signer's commitments.
            checkpoints: Also check the saved weights against their recorded digests.
            progress: Called with the batches done and the batches in all.
        """
        expected = None if key is None else keys.public_key(key)
        earlier = since.path if isinstance(since, Run) else None if since is None else Path(since).expanduser()
        return verify(self._location, expected, earlier, deep=deep, checkpoints=checkpoints, progress=progress)

    def sql(self, query: str) -> "pd.DataFrame":
        """Verifies what is new or was touched, then runs the query. docs/queries.md has the tables."""
        from nibble.audit.query.sql import execute, to_frame

        with execute(self._verified("queried"), query) as result:
            return to_frame(result)

    def publish(
        self,
        destination: RunPath,
        *,
        withhold_text: bool = False,
        keep: Iterable[int] = (),
        allow_open: bool = False,
        key: keys.KeyFile | None = None,
        warn: Callable[[str], None] = warnings.warn,
    ) -> "Published":
        """Copies the ledger, with its report and badge, to a new folder, or to one archive (.zip, .tar, .tar.gz).

        Args:
            withhold_text: Leave out prompts, answers, errors and source code. Needs the run's signing key.
            keep: The ids of rollouts whose text is shown while all other text is withheld.
            allow_open: Publish a run that is not sealed, as far as it has got.
            key: A file with the signing key, in place of the user's own.
            warn: Told of strings that look like secrets, before the copy appears.
        """
        from nibble.audit.publish import publish
        from nibble.audit.report.site import add_pages

        reader = self._verified("published")
        if reader.history.seal is None and not allow_open:
            raise LedgerError(f"{self.path} is not sealed; let it end, or publish it as it is with --allow-open")
        chosen = self._rollout_ids(keep)
        withhold_text = withhold_text or bool(chosen)
        if key is not None and not withhold_text:
            raise LedgerError("a key is only used to withhold text; add --withhold-text or leave the key out")
        target = Path(destination).expanduser().absolute()
        name = (self._location.run_folder or self.path).resolve().name

        def finish(copy: Path) -> None:
            add_pages(Run(copy), name)

        return publish(reader, target, finish, withhold_text=withhold_text, keep=chosen, key=key, warn=warn)

    def report(
        self, *, gpu_hour: float | None = None, hours_without_alarm: float = 8.0, recovery_hours: float = 0.5
    ) -> "Report":
        """Hours, cost, accuracy and alarms.

        Args:
            gpu_hour: Dollars for one GPU for an hour, in place of the run's `cost.gpu_hour`.
            hours_without_alarm: How long a fault would have gone unnoticed, for the spend that an alarm avoided.
            recovery_hours: How long it takes to mend a fault and roll back, for the same.
        """
        from nibble.audit.report.data import load_report_data
        from nibble.audit.report.summary import Assumptions, build_report

        with load_report_data(self) as found:
            return build_report(found, Assumptions(gpu_hour, hours_without_alarm, recovery_hours))

    def write_report(self, out: RunPath | None = None, *, beside: "Iterable[RunPath | Run]" = ()) -> Path:
        """Writes the report as one HTML file, by default `report.html` in the run's folder. `beside` are compared."""
        from nibble.audit.report.site import report_page, write_beside
        from nibble.audit.report.summary import Assumptions

        others = [beside] if isinstance(beside, str | os.PathLike | Run) else beside
        page, _ = report_page(open_all([self, *others]), Assumptions())
        return write_beside(self, None if out is None else Path(out), "report.html", page)

    def mirror(self, to: str, project: str | None = None) -> None:
        """Starts a process that copies metrics to `tensorboard`, `wandb` or `trackio` until the run ends."""
        from nibble.audit.live.mirror import check

        check(to)
        words = ["mirror", str(self.path), to, *(["--project", os.fspath(project)] if project else [])]
        # In a session of its own, so that Ctrl-C in the user's terminal does not cost the last steps.
        process = subprocess.Popen([sys.executable, "-m", "nibble", *words], start_new_session=True)
        threading.Thread(target=process.wait, daemon=True).start()

    def watch(self) -> None:
        """Shows progress until the run ends. Ctrl-C leaves the view, and not the run."""
        from nibble.audit.live.watch import watch

        watch(self, alive=self._alive)

    def _alive(self) -> bool:
        """Whether a writer still holds the run."""
        folder = self._location.run_folder
        return folder is not None and disk.is_held(disk.rank_lock(folder, 0))

    def _latest(self) -> Reader:
        """The signed history. Data files are checked when they are read."""
        with self._mutex:
            reader, self._reader = self._reader or Reader(self._location.ledger), None
            reader.advance()  # if it raises, the half-read history is dropped
            self._reader = reader
            return reader

    def _verified(self, purpose: str) -> Reader:
        reader = self._inspected(purpose, deep=True).reader
        assert reader is not None
        return reader

    def _inspected(self, purpose: str, *, deep: bool) -> Inspection:
        with self._mutex:
            found = inspect(self._location.ledger, deep=deep, earlier=self._inspections.get(deep))
            self._inspections[deep] = found
        if found.problems or found.reader is None:
            more = f" (and {len(found.problems) - 1:,} more)" if found.problems[1:] else ""
            raise LedgerError(
                f"{self.path} fails verification, so it is not {purpose}: "
                f"{one_line(str(found.problems[0]))}{more}; get a fresh copy, or see `nibble verify --deep`"
            )
        return found

    def _rollout_ids(self, given: Iterable[int]) -> set[int]:
        ids = {whole_number("keep", number) for number in given}
        if ids:
            known = self.sql("SELECT id FROM rollouts UNION ALL SELECT id FROM eval_rollouts")["id"]
            if unknown := sorted(ids.difference(known.tolist())):
                raise LedgerError(f"no rollout has the id {unknown[0]}; `select id from rollouts` lists them")
        return ids


def open(path: RunPath) -> Run:
    """A run's folder, its `ledger/` folder, or a published archive."""
    return Run(path)


def sql(runs: Iterable[RunPath | Run], query: str) -> "pd.DataFrame":
    """Queries several runs at once. Each table has a `run` column, with the name of the run's folder."""
    from nibble.audit.query.sql import execute, to_frame

    opened = open_all(runs)
    with execute({name: run._verified("queried") for name, run in opened.items()}, query) as result:
        return to_frame(result)


def open_all(runs: Iterable[RunPath | Run]) -> dict[str, Run]:
    """By the shortest ends of their paths that tell them apart."""
    given = [runs] if isinstance(runs, str | os.PathLike | Run) else list(runs)
    opened = [run if isinstance(run, Run) else Run(run) for run in given]
    paths = [(run._location.run_folder or run.path).resolve() for run in opened]
    if not paths or len(set(paths)) < len(paths):
        raise LedgerError("give at least one run, and each run once")
    depth = next(n for n in itertools.count(1) if len({path.parts[-n:] for path in paths}) == len(paths))
    return {one_line(str(Path(*path.parts[-depth:]))): run for path, run in zip(paths, opened, strict=True)}
