"""Rewards are written to real files and imported, since where code comes from is what is under test."""

import importlib
import importlib.util
import itertools
import sys
import textwrap

import pytest

from nibble.core.fingerprint import env_fingerprint


class Projects:
    """Makes each project in a fresh folder, with a fresh set of modules."""

    def __init__(self, root, monkeypatch):
        self._root, self._monkeypatch = root, monkeypatch
        self._numbers = itertools.count()

    def write(self, text):
        """`text` is main.py; a line `#: path` starts another file."""
        folder = self._root / f"project{next(self._numbers)}"
        for part in f"\n#: main.py\n{textwrap.dedent(text)}".split("\n#: ")[1:]:
            name, _, body = part.partition("\n")
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(body + "\n", encoding="utf-8")
        return folder

    def load(self, text):
        self.forget()
        folder = self.write(text)
        self._monkeypatch.syspath_prepend(folder)
        # Loaded from its path and never registered, under a name of its own, as `path.py:function` may be.
        spec = importlib.util.spec_from_file_location(folder.name, folder / "main.py")
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    def fingerprint(self, text):
        return env_fingerprint(reward=self.load(text).reward)

    def forget(self):
        for name, module in list(sys.modules.items()):
            namespace = object.__getattribute__(module, "__dict__") if type(module) is type(sys) else {}
            place = namespace.get("__file__") or getattr(namespace.get("__path__"), "_path", "")
            if str(self._root) in str(place):
                del sys.modules[name]
        sys.path[:] = [entry for entry in sys.path if not entry.startswith(str(self._root))]


@pytest.fixture
def projects(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    made = Projects(tmp_path, monkeypatch)
    yield made
    made.forget()
