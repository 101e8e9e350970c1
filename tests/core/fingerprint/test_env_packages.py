"""A library counts by its version, and the user's code by its text."""

import importlib
import json
import os
import sys
from importlib import metadata

import numpy
import pytest

import nibble
from nibble.core import values
from nibble.core.fingerprint import differences, env_fingerprint, is_user_module


def installed(name, version, path, body="def check(a): return 111", requires=""):
    """The files that `pip install --target` leaves."""
    info = f"{name.replace('-', '_')}-{version}.dist-info"
    return (
        f"\n#: {path}\n{body}\n#: {info}/RECORD\n{path},,"
        f"\n#: {info}/METADATA\nName: {name}\nVersion: {version}\n{requires}"
    )


USES = {
    "module": "import checker\ndef reward(a): return checker.check(a)",
    "function": "from checker import check\ndef reward(a): return check(a)",
    "lazy": "def reward(a):\n    from checker import check\n    return check(a)",
    "itself": "from checker import check as reward",
}


@pytest.mark.parametrize("code", USES.values(), ids=USES)
def test_a_package_counts_by_its_version(projects, code):
    old, new = (projects.fingerprint(code + installed("py-checker", v, "checker.py")) for v in ("1.0", "1.1"))
    assert not old.partial
    assert b"111" not in old.manifest
    assert differences(old.manifest, new.manifest) == ["package py-checker changed from 1.0 to 1.1"]


def test_a_lazily_imported_package_is_not_imported(projects):
    projects.fingerprint(USES["lazy"] + installed("checker", "1", "checker.py"))
    assert "checker" not in sys.modules


def test_requirements_count_but_extras_and_unused_imports_do_not(projects):
    requires = "Requires-Dist: Needed_One>=1\nRequires-Dist: numpy; extra == 'fast'"
    found = projects.fingerprint(
        "import pydantic\n"
        + USES["module"]
        + installed("checker", "1", "checker.py", requires=requires)
        + installed("needed-one", "2", "needed.py", requires="Requires-Dist: checker")
    )
    assert found.read()["packages"].keys() == {"python", "checker", "needed-one"}


@pytest.mark.parametrize(
    "code",
    [
        "import corp.one\ndef reward(a): return corp.one.check(a)",
        "def reward(a):\n    from corp import one\n    return one.check(a)",
    ],
)
def test_a_namespace_package_counts_the_part_that_is_used(projects, code):
    parts = [installed(f"corp-{name}", "1", f"site-packages/corp/{name}.py") for name in ("one", "two")]
    files = "".join(parts).replace("#: corp_", "#: site-packages/corp_").replace("\nsite-packages/", "\n")
    found = projects.fingerprint(f"import sys\nsys.path.append(__file__[:-7] + 'site-packages')\n{code}{files}")
    assert not found.partial
    assert found.read()["packages"].keys() == {"python", "corp-one"}


def test_an_install_from_git_counts_by_its_commit(projects):
    origin = json.dumps({"url": "https://example.org/c.git", "vcs_info": {"commit_id": "abc123"}})
    files = installed("checker", "1", "checker.py") + f"\n#: checker-1.dist-info/direct_url.json\n{origin}"
    assert projects.fingerprint(USES["module"] + files).read()["packages"]["checker"] == "1@abc123"


def test_a_package_upgraded_after_import_does_not_pass_for_the_new_one(projects):
    files = installed("checker", "2.0", "checker.py", body="__version__ = '1.0'\ncheck = len")
    assert projects.fingerprint(USES["module"] + files).read()["packages"]["checker"] == "2.0 (loaded: 1.0)"


def test_an_editable_install_is_the_users_code(projects):
    files = installed("checker", "1", "checker.pth", body="") + "\n#: checker.py\ndef check(a): return 111"
    assert projects.fingerprint(USES["module"] + files).read()["code"]["check"] == {
        "source": "def check(a): return 111"
    }


def test_a_package_with_no_metadata_is_listed(projects):
    path = "import sys\nsys.path.append(__file__[:-7] + 'site-packages')\n"
    found = projects.fingerprint(path + USES["module"] + "\n#: site-packages/checker.py\ncheck = len")
    assert found.read()["uncaptured"] == ["the package checker has no record of its version"]


def test_the_arguments_of_a_packages_factory_count(projects):
    files = installed("checker", "1", "checker.py", body="def make(limit):\n    return lambda a: a < limit")
    old, new = (projects.fingerprint(f"import checker\nreward = checker.make({n}){files}") for n in (1, 2))
    assert differences(old.manifest, new.manifest) == ["value limit in <lambda> changed from 1 to 2"]


def test_a_packages_object_counts_by_its_state_without_remembered_hashes(projects):
    body = "class Scorer:\n    def __init__(self, n): self.n, self._own_hash = n, id(self)"
    files = installed("checker", "1", "checker.py", body=body)
    old, new = (projects.fingerprint(f"import checker\nreward = checker.Scorer({n}){files}") for n in (1, 2))
    assert differences(old.manifest, new.manifest) == ["reward.n changed from 1 to 2"]


def test_nibble_counts_as_a_package_with_those_that_it_calls():
    found = env_fingerprint(reward=values.canonical).read()
    assert found["code"] == {}
    assert found["packages"]["nibble-rl"] == nibble.__version__
    assert found["packages"]["rfc8785"] == metadata.version("rfc8785")


def test_the_maths_reward_brings_in_math_verify(projects):
    found = projects.fingerprint("import nibble.env\ndef reward(a): return nibble.env.math_reward(a, '1')")
    assert not found.partial
    for name in ("math-verify", "sympy"):
        assert found.read()["packages"][name] == metadata.version(name)


def test_which_modules_are_the_users(projects):
    main = projects.load("import lab.rules\n#: lab/rules.py\n")
    assert all(map(is_user_module, [main, main.lab, main.lab.rules]))
    others = [sys, os, os.path, json, importlib.import_module("_io"), numpy, numpy.linalg, nibble, values]
    assert not any(map(is_user_module, others))
