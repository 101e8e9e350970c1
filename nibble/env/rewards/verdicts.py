"""Reads a judge's reply. Only a whole JSON object with a score on the scale counts: nothing is guessed or clamped."""

import contextlib
import json
from collections import Counter
from typing import Any


def read_verdict(content: object, scale: tuple[float, float]) -> dict[str, Any]:
    """Returns the `reward`, scaled from 0 to 1, and `reasoning` in a judge's reply. Raises ValueError without one."""
    return _scaled(_last_json(content, "score"), scale)


def read_ranking(content: object, count: int, scale: tuple[float, float]) -> dict[int, dict[str, Any]]:
    """Returns the valid verdicts in a judge's ranking, by answer id from 1. An id that appears twice is left out."""
    reply = _last_json(content, "scores")
    entries = reply.get("scores") if isinstance(reply, dict) else reply
    entries = [entry for entry in entries if isinstance(entry, dict)] if isinstance(entries, list) else []
    ids = Counter(str(entry.get("id")) for entry in entries)
    wanted, found = {str(number) for number in range(1, count + 1)}, {}
    for entry in entries:
        if (name := str(entry.get("id"))) in wanted and ids[name] == 1:
            with contextlib.suppress(ValueError):
                found[int(name)] = _scaled(entry, scale)
    return found


def _last_json(content: object, key: str) -> Any:
    """Parses a judge's reply as JSON, or else its last object with `key`, since an earlier one may quote the answer."""
    text = content.rpartition("</think>")[2].strip() if isinstance(content, str) else ""
    if not text:
        raise ValueError("its reply is empty")
    with contextlib.suppress(ValueError):
        return json.loads(text)
    decoder, found, start = json.JSONDecoder(), None, text.find("{")
    while start >= 0:
        try:
            value, end = decoder.raw_decode(text, start)
        except ValueError:
            if text[start + 1 :].lstrip().startswith('"'):  # cut off, and what is inside it is no verdict
                found = None
                break
            end = start + 1
        else:
            found = value if key in value else found
        start = text.find("{", end)
    if found is None:
        raise ValueError(f"its reply holds no whole JSON object with {key!r}: {text!r:.200}")
    return found


def _scaled(verdict: Any, scale: tuple[float, float]) -> dict[str, Any]:
    score, reasoning = (
        (verdict.get("score"), verdict.get("reasoning")) if isinstance(verdict, dict) else (verdict, None)
    )
    low, high = scale
    if isinstance(score, str):
        with contextlib.suppress(ValueError):
            score = float(score)
    if isinstance(score, bool) or not isinstance(score, int | float) or not low <= score <= high:
        raise ValueError(f"its score {score!r:.60} is not a number from {low:g} to {high:g}")
    return {"reward": (score - low) / (high - low), "reasoning": "" if reasoning is None else str(reasoning)}
