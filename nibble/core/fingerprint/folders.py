"""Writes paths relative to the code that holds them, so that moving a project changes no fingerprint."""

import contextlib
import functools
import os
import sys
from pathlib import Path
from typing import Any

from nibble.core.fingerprint.origins import home_of, is_user_class, is_user_function

_PROJECT_MARKS = ("pyproject.toml", "setup.py", ".git")


class Folders:
    """Rewrites absolute paths as `<folder>/...`, relative to the folder of one of the given source files.

    Only a path inside such a folder, or inside the project that holds it, is rewritten.
    """

    def __init__(self, *files: object) -> None:
        self._places = [place for file in files if isinstance(file, str) for place in _places(file)]

    def portable(self, text: str) -> str:
        if os.sep not in text:
            return text
        if text == sys.executable:
            return "<python>"
        for folder, project in self._places:
            if (text + os.sep).startswith(folder + os.sep):
                return "<folder>" + text[len(folder) :]
            if (text + os.sep).startswith(project + os.sep):
                return f"<folder>{os.sep}{os.path.relpath(project, folder)}{text[len(project) :]}"
        return text


@functools.lru_cache(maxsize=256)
def _places(file: str) -> list[tuple[str, str]]:
    places = []
    with contextlib.suppress(OSError, ValueError):
        for folder in dict.fromkeys([Path(file).absolute().parent, Path(file).resolve().parent]):
            above = (folder, *folder.parents[:-1])
            projects = (path for path in above if any((path / mark).exists() for mark in _PROJECT_MARKS))
            if folder != folder.parent:
                places.append((str(folder), str(next(projects, folder))))
    return places


def file_behind(root: Any, depth: int = 4) -> str | None:
    """Returns the source file of the first user-written function or class in `root`, or None if none is found.

    It looks through up to `depth` levels of lists, tuples, dicts, partials and decorators.
    """
    with contextlib.suppress(Exception):  # the user's object can raise anything
        if is_user_function(root):
            return _file(root.__globals__)
        if type(root) in (list, tuple, dict):
            inner = list(root.values() if isinstance(root, dict) else root)[:20]
        elif is_user_class(kind := root if isinstance(root, type) else type(root)):
            return _file(home_of(kind)) or file_behind(list(filter(is_user_function, vars(kind).values())))
        else:
            inner = [getattr(root, name, None) for name in ("func", "__func__", "__wrapped__")]
        if depth:
            return next(filter(None, (file_behind(part, depth - 1) for part in inner if part is not None)), None)
    return None


def _file(namespace: Any) -> str | None:
    file = namespace.get("__file__")
    return file if isinstance(file, str) and not file.startswith("<") else None
