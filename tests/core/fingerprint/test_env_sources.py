"""Source is shown only when it is the code that runs, wherever it was typed."""

import ast
import hashlib
import json
import linecache
import subprocess
import sys
from pathlib import Path

import pytest
import rfc8785

from nibble.core.fingerprint import differences, env_fingerprint

REWARD = "def reward(answer: str, floor=-1):\n    return 2"
PRINT = "\nfrom nibble.core.fingerprint import env_fingerprint as f\nprint(f(reward=reward).manifest.decode())"


def test_the_manifest_is_canonical_json_as_documented(projects):
    found = projects.fingerprint("import re\nN = 3\ndef reward(a, k=(1,)):\n    return re.escape(a) * N")
    assert found.manifest == rfc8785.dumps(
        {
            "fingerprint": "env",
            "format": 1,
            "roots": {"reward": {"$": "code", "name": "reward"}},
            "code": {
                "reward": {
                    "source": "def reward(a, k=(1,)):\n    return re.escape(a) * N",
                    "reads": {"N": 3, "re": {"$": "import", "name": "re"}},
                    "defaults": {"k": {"$": "tuple", "items": [1]}},
                }
            },
            "packages": {"python": sys.version.split()[0]},
            "uncaptured": [],
        }
    )
    assert found.digest == hashlib.sha256(found.manifest).hexdigest()


@pytest.mark.parametrize(
    ("old", "new"),
    [("return 2", "return 3"), ("=-1", "=-5"), (": str", ": int"), ("return 2", "return (")],
    ids=["body", "default", "annotation", "syntax error"],
)
def test_a_file_edited_after_import_does_not_pass_for_what_ran(projects, old, new):
    module = projects.load(REWARD)
    Path(module.__file__).write_text(REWARD.replace(old, new))
    found = env_fingerprint(reward=module.reward)
    assert found.partial
    assert found.read()["uncaptured"] == [
        "reward is recorded as bytecode, because its file no longer matches the code that was imported"
    ]
    assert "source" not in found.read()["code"]["reward"]


def test_an_edit_elsewhere_in_the_file_changes_nothing(projects):
    expected = projects.fingerprint(REWARD)
    module = projects.load(REWARD)
    Path(module.__file__).write_text(f"import os\n\n\ndef other():\n    return 2\n\n\n{REWARD}")
    assert env_fingerprint(reward=module.reward) == expected


def test_source_that_was_seen_before_an_edit_is_still_used(projects):
    module = projects.load(REWARD)
    before = env_fingerprint(reward=module.reward)
    Path(module.__file__).write_text(REWARD.replace("2", "3"))
    assert env_fingerprint(reward=module.reward) == before


def test_a_deleted_file_leaves_the_bytecode(projects):
    module = projects.load(REWARD)
    Path(module.__file__).unlink()
    assert env_fingerprint(reward=module.reward).read()["uncaptured"] == [
        "reward is recorded as bytecode, because its source is not available"
    ]


def test_a_notebook_cell_counts_as_source(projects, monkeypatch):
    cell = "import re\ndef reward(a):\n    return re.match('é', a)\n"
    name, namespace = "/tmp/ipykernel_1/42.py", {"__name__": "__main__"}
    # As IPython does it: the cell lives only in linecache, and each statement is compiled alone.
    monkeypatch.setitem(linecache.cache, name, (len(cell), None, cell.splitlines(keepends=True), name))
    for statement in ast.parse(cell).body:
        exec(compile(ast.Module([statement], []), name, "exec"), namespace)
    assert env_fingerprint(reward=namespace["reward"]) == projects.fingerprint(cell)


def test_python_dash_c_counts_as_source(projects):
    printed = subprocess.check_output([sys.executable, "-B", "-c", REWARD + PRINT, "-c", "argument"])
    assert printed.strip() == projects.fingerprint(REWARD).manifest


def test_a_function_sent_by_cloudpickle_keeps_its_fingerprint(projects):
    cloudpickle = pytest.importorskip("cloudpickle")
    reward = projects.load(f"N = 3\n{REWARD} * N").reward
    assert env_fingerprint(reward=cloudpickle.loads(cloudpickle.dumps(reward))) == env_fingerprint(reward=reward)


def test_a_script_on_standard_input_is_partial():
    printed = subprocess.check_output([sys.executable, "-"], input=(REWARD + PRINT).encode())
    assert json.loads(printed)["uncaptured"] == ["reward is recorded as bytecode, because its source is not available"]


@pytest.mark.parametrize("namespace", [{}, {"__name__": "json"}])
def test_code_without_source_still_tells_versions_apart(namespace):
    def fingerprint(text):
        scope = dict(namespace)
        exec(text + "\nclass Grader:\n    def __call__(self, a): return reward(a)", scope)
        return env_fingerprint(reward=scope["Grader"]())

    old, new = fingerprint(REWARD), fingerprint(REWARD.replace("2", "3"))
    assert old.partial
    assert fingerprint("\n\n" + REWARD) == old
    assert differences(old.manifest, new.manifest) == [
        "the bytecode of reward changed, and there is no source to compare"
    ]


def test_indentation_is_removed_from_code_but_not_from_strings(projects):
    method = '''
        class G:
            @staticmethod
            def reward(a):
                return a == """x
            y"""  # why
        reward = G.reward'''
    assert projects.fingerprint(method).read()["code"]["G.reward"]["source"] == (
        'def reward(a):\n    return a == """x\n    y"""'
    )


@pytest.mark.parametrize(
    ("line", "gap"),
    [
        ("open(a).read()", "reward reads a file"),
        ("pathlib.Path(a).read_text()", "reward reads a file"),
        ("open(a, 'a').write(a)", None),
        ("os.environ['STRICT']", "reward reads the environment variable STRICT"),
        ("os.getenv(a)", "reward reads an environment variable"),
        ("os.environ.get('OPENAI_API_KEY')", None),
        ("subprocess.run(a)", "reward starts another program"),
        ("globals()[a]", "reward reaches code by name at run time, with globals()"),
        ("eval(a)", "reward reaches code by name at run time, with eval()"),
        ("eval(a, {})", None),
        ("sys.modules[a].check()", "reward reads sys.modules"),
        ("later(a)", "reward reads later, which is not defined yet"),
        ("import not_a_module", "reward imports not_a_module, which is not installed"),
        ("import exits", "reward imports exits, which raised SystemExit"),
    ],
)
def test_what_cannot_be_followed_is_listed(projects, line, gap):
    code = f"import os, pathlib, subprocess, sys\ndef reward(a):\n    {line}\n#: exits.py\nraise SystemExit"
    found = projects.fingerprint(code)
    assert found.read()["uncaptured"] == ([gap] if gap else [])
    assert found.partial == bool(gap)


@pytest.mark.parametrize("roots", [{}, {"reward": None}, {"tools": []}, {"reward": "math"}])
def test_no_code_is_partial(roots):
    found = env_fingerprint(**roots)
    assert found.partial
    assert found.read()["uncaptured"] == ["no reward or other code was given"]
