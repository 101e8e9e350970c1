"""Puts a verdict into words, claiming no more than was checked."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nibble.audit.verify.verdict import Period, Verdict

_SHOWN = 20  # problems; `--json` has them all

_LIMITS = (
    "This shows that nothing was changed, removed, added or reordered since that key signed it.\n"
    "It does not prove that the signer recorded the truth, or that the environment was sound."
)


def summarize(verdict: "Verdict") -> str:
    if not verdict.intact:
        more = len(verdict.problems) - _SHOWN
        problems = verdict.problems[:_SHOWN] + ([f"and {more:,} more"] if more > 0 else [])
        return "\n  ".join(["FAILED: this run does not verify.", *problems])
    if verdict.sealed:
        headline = f"Verified: intact and sealed ({verdict.status})."
    else:
        headline = "Intact but not sealed: the run is still going, crashed, or was cut short."
    if verdict.imported:
        headline += "\nIMPORTED from another tool's log: no live record, and the signer vouches only for the copy."
    rows = [
        ("run", f"{verdict.run}"),
        ("signer", f"{verdict.signer}"),
        ("", "the key that you gave" if verdict.signer_checked else _UNCHECKED),
        ("checked", _checked(verdict)),
        *([("", "and all text against its commitments")] if verdict.deep else []),
        *_fingerprints(verdict.fingerprints),
        ("rollouts", f"{verdict.rollouts:,}"),
        *(
            ("", f"{count:>{len(f'{verdict.rollouts:,}')},} {outcome} ({count / verdict.rollouts:.1%})")
            for outcome, count in verdict.outcomes.items()
        ),
    ]
    if verdict.withheld:
        rows.append(("text", "withheld by the signer, who is bound to it by commitments"))
    if verdict.extends:
        rows.append(("extends", verdict.extends))
    if verdict.checkpoint_files is not None:
        rows.append(("weights", f"{verdict.checkpoint_files:,} checkpoint files match their digests"))
    rows += [("note", note) for note in verdict.notes]
    return "\n".join([headline, *(f"  {label:<9}{value}" for label, value in rows), "", _LIMITS])


_UNCHECKED = "unchecked: anyone can sign a run; pass --key with the key that you expect"


def _checked(verdict: "Verdict") -> str:
    entries = f"{verdict.entries:,} {'entry' if verdict.entries == 1 else 'entries'}"
    return f"the signature, {entries}, every file's digest, the outcome rules and the counts"


def _fingerprints(periods: list["Period"]) -> list[tuple[str, str]]:
    rows = []
    for number, period in enumerate(periods):
        if number:
            step = "" if period.first_step is None else f", from step {period.first_step}"
            rows.append(("changed", f"on a resume{step}, to:"))
        rows += [("config", period.config), ("env", period.env)]
        if period.partial:
            rows.append(("", "partial: some of the code or settings could not be captured"))
    return rows
