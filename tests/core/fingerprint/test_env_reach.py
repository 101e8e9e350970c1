"""Each case is a reward with the number 111 somewhere in its reach, and 999 where it cannot matter."""

import json
import os
import re
import shlex
import subprocess
import sys

import pytest

from nibble.core.fingerprint import differences, env_fingerprint

CASES = {
    "body": "def reward(a): return 111",
    "async": "async def reward(a): return 111",
    "generator inside": "def reward(a): return sum(x * N for x in a)\nN = 111",
    "lambda beside another": "other, reward = (lambda a: 999), (lambda a: 111)",
    "lambda in a lambda": "reward = (lambda unused: lambda a: 111)(999)",
    "lambda over lines": "reward = dict(f=lambda a: (\n  111\n), g=999)['f']",
    "closure": "def make(n, unused):\n    return lambda a: n\nreward = make(111, 999)",
    "recursive closure": """
        def make(n):
            def reward(a): return reward(a[1:]) if a else n
            return reward
        reward = make(111)""",
    "default": "N = 111\ndef reward(a, n=N): return n",
    "keyword default": "N = 111\ndef reward(a, *, n=N): return n",
    "partial": "import functools\ndef f(a, n): return n\nreward = functools.partial(f, n=111)",
    "function attribute": "def reward(a): return reward.n\nreward.n = 111",
    "attribute of a cache": """
        import functools
        @functools.cache
        def reward(a): return reward.n
        reward.n = 111""",
    "attribute of a wrapper": """
        import contextlib
        @contextlib.contextmanager
        def reward(a): yield reward.n
        reward.n = 111""",
    "assigned docstring": "def reward(a): return 1\nreward.__doc__ = 'Adds 111.'",
    "odd defaults": "def reward(a, b=(-1, 'x'), c=-True, d=[], e=-111): return e",
    "helper's helper": """
        def unused(): return 999
        def inner(): return 111
        def outer(): return inner()
        def reward(a): return outer()""",
    "helpers in a table": "T = {'x': lambda: 111}\ndef reward(a): return T[a]()",
    "helpers in a set": """
        def make(n): return lambda: n
        S = {make(n) for n in (5, 111, 7, 8)}
        def reward(a): return sum(f() for f in S)""",
    "set of strings": "S = {'a', 'b', 'c', '111'}\ndef reward(a): return a in S or a in {'x', 'y', 'z'}",
    "one key of a dict": "C = {'floor': 111, 'out': 999}\ndef reward(a): return C['floor']",
    "one field of the arguments": """
        import argparse
        args = argparse.Namespace(floor=111, resume=999)
        def reward(a): return args.floor""",
    "class inside": """
        N = 111
        def reward(a):
            class Local:
                N = N
                twice = N * 2
            return Local.twice""",
    "decorator's argument": """
        import functools
        def scaled(n):
            def decorate(f):
                @functools.wraps(f)
                def wrapper(a): return n * f(a)
                return wrapper
            return decorate
        @scaled(111)
        def reward(a): return 1""",
    "under a decorator": "def d(f): return lambda a: f(a)\n@d\ndef reward(a): return 111",
    "under a cache": "import functools\n@functools.cache\ndef reward(a): return 111\nreward(999)",
    "under a context manager": """
        import contextlib
        @contextlib.contextmanager
        def scope(): yield 111
        def reward(a):
            with scope() as n: return n""",
    "single dispatch": """
        import functools
        @functools.singledispatch
        def reward(a): return 0
        @reward.register(str)
        def _(a): return 111
        reward('999')""",
    "callable instance": """
        class Grader:
            def __init__(self, n): self.n = n
            def __call__(self, a): return self.n
        reward = Grader(111)""",
    "slots": """
        class Grader:
            __slots__ = ('n', 'unset')
            def score(self, a): return self.n
        grader = Grader()
        grader.n = 111
        reward = grader.score""",
    "inherited property": """
        import abc
        class Base(abc.ABC):
            @property
            def n(self): return 111
        class Grader(Base):
            def __call__(self, a): return super().n
        reward = Grader()""",
    "class attribute": """
        class Grader:
            N = 111
            @classmethod
            def score(cls, a): return cls.N
        reward = Grader.score""",
    "static method": """
        class Tools:
            @staticmethod
            def n(): return 111
        def reward(a): return Tools.n()""",
    "dataclass factory": """
        import rules
        def reward(a): return rules.Rule().weights
        #: rules.py
        import dataclasses
        @dataclasses.dataclass(frozen=True, order=True)
        class Rule:
            weights: list[int] = dataclasses.field(default_factory=lambda: [111])""",
    "named tuple default": """
        import typing
        class Rule(typing.NamedTuple):
            n: int = 111
        def reward(a): return Rule().n""",
    "named tuple instance": """
        import collections
        RULE = collections.namedtuple('Rule', 'n')(111)
        def reward(a): return RULE.n""",
    "enum": "import enum\nclass E(enum.Enum):\n    A = 111\ndef reward(a, e=E.A): return e.value",
    "nested pydantic validator": """
        from models import Outer
        def reward(a): return Outer.model_validate_json(a)
        #: models.py
        import typing, pydantic
        class Inner(pydantic.BaseModel):
            n: typing.Annotated[int, pydantic.Field(gt=0)] = 1
            kind: typing.Literal['a', 'b'] | None = None
            @pydantic.field_validator('n')
            @classmethod
            def check(cls, n): return n + 111
        class Outer(pydantic.BaseModel):
            inner: list[Inner] | None = None""",
    "exception class": """
        class Wrong(Exception):
            code = 111
        def reward(a): raise Wrong""",
    "class from a factory": """
        import abc
        Rule = abc.ABCMeta('Rule', (), {'n': 111})
        def reward(a): return Rule.n""",
    "subclass of dict": "class D(dict): pass\nT = D(n=111)\ndef reward(a): return T.get(a)",
    "pattern": "import re\nP = re.compile('111')\ndef reward(a): return P.match(a)",
    "method of a pattern": "import re\nreward = re.compile('111').match",
    "fraction": "from fractions import Fraction\nF = Fraction(1, 111)\ndef reward(a): return F",
    "deque": "import collections\nD = collections.deque([111])\ndef reward(a): return D",
    "defaultdict": "import collections\nD = collections.defaultdict(lambda: 111)\ndef reward(a): return D[a]",
    "item getter": "import operator\nreward = operator.itemgetter(111)",
    "template": "import string\nT = string.Template('111')\ndef reward(a): return T.substitute()",
    "array": "import numpy as np\nW = np.array([1, 111])\ndef reward(a): return W @ a",
    "table": "import pandas as pd\nT = pd.DataFrame({'a': ['x'], 'b': [111]})\ndef reward(a): return T.b",
    "long list": "L = [*range(20_000), 111]\ndef reward(a): return a in L",
    "path beside the code": """
        from pathlib import Path
        P, S = Path(__file__).parent / '111', str(Path(__file__).resolve().parent)
        def reward(a): return P, S, __file__, __name__""",
    "path in a partial": """
        import functools, os
        reward = functools.partial(lambda a, at: at, at=os.path.join(os.path.dirname(__file__), '111'))""",
    "path elsewhere in the project": """
        from src.rules import reward
        #: pyproject.toml
        #: src/rules.py
        from pathlib import Path
        DATA = Path(__file__).parents[1] / 'data' / '111'
        def reward(a): return DATA""",
    "beside a logger and a lock": """
        import logging, threading, asyncio
        log, lock, gate = logging.getLogger(__name__), threading.Lock(), asyncio.Semaphore(3)
        def reward(a): return log, lock, gate, 111""",
    "module attribute": """
        import helpers
        def reward(a): return helpers.n()
        #: helpers.py
        UNUSED = 999
        def n(): return 111""",
    "module passed whole": """
        import helpers
        def reward(a): return getattr(helpers, a)()
        #: helpers.py
        def n(): return 111""",
    "module in a closure": """
        def make():
            import helpers
            return lambda a: helpers.N
        reward = make()
        #: helpers.py
        N, UNUSED = 111, 999""",
    "import inside": """
        def reward(a):
            import helpers
            return [helpers.N for _ in a]
        #: helpers.py
        N, UNUSED = 111, 999""",
    "from-import inside": """
        def reward(a):
            from helpers import m, n as other
            return m + other()
        #: helpers.py
        m, UNUSED = 1, 999
        def n(): return 111""",
    "dotted imports inside": """
        def reward(a):
            import lab.deep.one as one
            import lab.deep.two
            return one.N + lab.deep.two.N
        #: lab/deep/one.py
        N, UNUSED = 1, 999
        #: lab/deep/two.py
        N = 111""",
    "relative import inside": """
        from lab.rules import reward
        #: lab/__init__.py
        #: lab/rules.py
        def reward(a):
            from . import limits
            return limits.N
        #: lab/limits.py
        N, UNUSED = 111, 999""",
    "module named like a standard one": """
        from sched import reward
        #: sched.py
        def reward(a): return 111""",
}

PRINT_DIGESTS = """
import json, sys
from nibble.core.fingerprint import env_fingerprint
digests = []
for folder in sys.argv[1:]:
    sys.path.insert(0, folder)
    module = type(sys)("__main__")
    module.__file__ = folder + "/main.py"
    exec(compile(open(module.__file__).read(), module.__file__, "exec"), vars(module))
    digests.append(env_fingerprint(reward=module.reward).digest)
    for name in [name for name in sys.modules if name.split(".")[0] in ("helpers", "lab", "rules", "src")]:
        del sys.modules[name]
    sys.path.remove(folder)
print(json.dumps(digests))
"""


@pytest.fixture(autouse=True)
def without_the_standard_sched(monkeypatch):
    monkeypatch.delitem(sys.modules, "sched", raising=False)


@pytest.mark.parametrize("name", CASES)
def test_the_reward_is_captured_in_full(projects, name):
    assert projects.fingerprint(CASES[name]).read()["uncaptured"] == []


@pytest.mark.parametrize("name", [name for name in CASES if "999" in CASES[name]])
def test_a_value_that_the_reward_cannot_reach_does_not_count(projects, name):
    old, new = (projects.fingerprint(CASES[name].replace("999", number)) for number in ("999", "888"))
    assert new.read() == old.read()


@pytest.mark.parametrize("name", CASES)
def test_a_change_to_a_value_that_the_reward_reaches_is_described(projects, name):
    old, new = (projects.fingerprint(CASES[name].replace("111", number)) for number in ("111", "222"))
    stored_as_digest = name in ("array", "long list")
    expected = r"from <.* with digest \w+> to <.* with digest \w+>" if stored_as_digest else r"111.*222|222.*111"
    assert re.search(expected, " ".join(differences(old.manifest, new.manifest)))


def test_another_process_folder_and_hash_seed_give_the_same_digests(projects):
    here = {name: projects.fingerprint(code).digest for name, code in CASES.items()}
    for seed in ("1", "2"):
        folders = [str(projects.write(code)) for code in CASES.values()]
        printed = subprocess.check_output(
            [sys.executable, "-c", PRINT_DIGESTS, *folders], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        assert dict(zip(CASES, json.loads(printed), strict=True)) == here


def test_a_lazy_import_counts_the_same_before_and_after_the_first_call(projects):
    reward = projects.load(CASES["dotted imports inside"]).reward
    before = env_fingerprint(reward=reward)
    assert reward("") == 112
    assert env_fingerprint(reward=reward) == before


def test_the_order_of_a_dict_counts(projects):
    code = "RULES = {}\ndef reward(a): return next(iter(RULES))"
    old = projects.fingerprint(code.replace("{}", "{'a': 1, 'b': 2}"))
    new = projects.fingerprint(code.replace("{}", "{'b': 2, 'a': 1}"))
    assert differences(old.manifest, new.manifest) == ["the keys of value RULES in reward are in a different order"]


def test_a_patched_library_function_is_the_users_code(projects, monkeypatch):
    monkeypatch.setattr(shlex, "split", shlex.split)
    found = projects.fingerprint("import shlex\nshlex.split = lambda a: 111\ndef reward(a): return shlex.split(a)")
    assert found.read()["code"]["<lambda>"] == {"source": "lambda a: 111"}
