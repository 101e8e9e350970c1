"""Captured values: secrets stay out, and no object is odd enough to stop a run."""

import json
import pickle
from unittest import mock

import numpy as np
import pytest
import rfc8785
from hypothesis import given
from hypothesis import strategies as st

from nibble.core.fingerprint import config_fingerprint, env_fingerprint

SECRET_PLACES = {
    "global, by look": "K = 'sk-' + 'VALUE' * 5\ndef reward(a): return K",
    "global, by name": "API_KEY = 'VALUE'\ndef reward(a): return API_KEY",
    "one key of a dict": "C = {'api_key': 'VALUE'}\ndef reward(a): return C['api_key']",
    "one of several keys": "API_KEYS = {'judge': 'VALUE', 'n': 1}\ndef reward(a): return API_KEYS['judge']",
    "named tuple": "import collections\nreward = collections.namedtuple('C', 'api_key')('VALUE')",
    "field": "import pydantic\nclass reward(pydantic.BaseModel):\n    token: str = 'VALUE'",
    "header": "H = {'Authorization': 'VALUE'}\ndef reward(a): return H",
    "header pair": "H = [(b'Authorization', b'VALUE')]\ndef reward(a): return H",
    "literal, by look": "def reward(a): return 'hf_VALUEVALUEVALUEVALUEVALUE'",
    "comment": "def reward(a):\n    # hf_VALUEVALUEVALUEVALUEVALUE\n    return a",
    "keyword": "def reward(a): return dict(é='é', api_key='VALUE', password=('VALUE'\n  'x'), n=1)",
    "default": "def reward(a, password='VALUE', *, n, token='VALUE'): return a",
    "fallback": "import os\ndef reward(a): return os.getenv('JUDGE_API_KEY', 'VALUE')",
    "attribute": """
        class Judge:
            def __init__(self): self._api_key = 'VALUE'
            def __call__(self, a): return self._api_key
        reward = Judge()""",
    "pydantic": "import pydantic\nK = pydantic.SecretStr('VALUE')\ndef reward(a): return K",
    "environment": "from os import environ\nenviron['NIBBLE_TEST'] = 'VALUE'\ndef reward(a): return environ",
    "URL": "U = 'postgres://me:VALUE@db/runs'\ndef reward(a): return U",
}


@pytest.mark.parametrize("code", SECRET_PLACES.values(), ids=SECRET_PLACES)
def test_a_secret_is_left_out_and_rotating_it_changes_nothing(projects, monkeypatch, code):
    monkeypatch.setenv("NIBBLE_TEST", "")
    old, new = (projects.fingerprint(code.replace("VALUE", value)) for value in ("Tr0ub4dor", "c0rrectHorse"))
    assert b"Tr0ub4dor" not in old.manifest
    assert old == new


def test_names_that_only_sound_secret_hide_nothing(projects):
    found = projects.fingerprint(
        """
        SECRET, ANSWER_KEY, token = 42, 'ABCD', '</think>'
        def check_password(a): return 7
        def reward(a): return SECRET, ANSWER_KEY, token, check_password(a)"""
    )
    assert found.read()["code"]["reward"]["reads"] == {
        "SECRET": 42,
        "ANSWER_KEY": "ABCD",
        "token": "</think>",
        "check_password": {"$": "code", "name": "check_password"},
    }


def test_an_object_can_say_what_identifies_it(projects):
    code = """
        import random
        class Box:
            def __init__(self, image): self.image, self.pool = image, random.Random()
            def __nibble_fingerprint__(self): return {'image': self.image}
        box = Box('a')
        def reward(a): return box.pool"""
    found = projects.fingerprint(code)
    assert not found.partial
    assert found.read()["code"]["reward"]["reads"]["box"]["state"] == {"image": "a"}


@pytest.mark.parametrize(
    "made",
    [
        "random.Random()",
        "numpy.random.default_rng()",
        "itertools.count()",
        "(n for n in ())",
        "concurrent.futures.ThreadPoolExecutor()",
        "sqlite3.connect(':memory:')",
    ],
)
def test_live_state_is_listed_and_leaves_the_digest_stable(projects, made):
    code = f"import concurrent.futures, itertools, numpy, random, sqlite3\nX = {made}\ndef reward(a): return X"
    first = projects.fingerprint(code)
    [gap] = first.read()["uncaptured"]
    assert gap.startswith("X in reward (")
    assert projects.fingerprint(code) == first


def test_the_users_callback_is_found_inside_an_unreadable_object(projects):
    found = projects.fingerprint("import threading\nreward = threading.Thread(target=lambda: 111)")
    assert found.partial
    assert found.read()["code"]["<lambda>"] == {"source": "lambda: 111"}


class Hostile:
    def __getattribute__(self, name):
        raise RuntimeError(name)

    def __repr__(self):
        raise RuntimeError


class BadHook:
    def __nibble_fingerprint__(self):
        raise OSError


def cycle():
    items = [1]
    items.append({"again": items})
    return items


def nest(depth, width):
    value = []
    for _ in range(depth):
        value = [value] * width
    return value


ODD = {
    "hostile": (Hostile, True),
    "failing hook": (BadHook, True),
    "mock": (mock.MagicMock, None),
    "cycle": (cycle, False),
    "deep": (lambda: nest(5000, 1), True),
    "exponential": (lambda: nest(15, 10), True),
    "long": (lambda: [0] * 5_000_000, True),
    "long text": (lambda: "x" * 20_000_000, False),
    "huge array": (lambda: np.broadcast_to(0.0, (10**6, 10**6)), True),
    "huge integer": (lambda: 10**10_000, False),
    "surrogates": (lambda: {"\ud800": "\udfff\0", "$": 1, 2: 1e300}, False),
}


@pytest.mark.parametrize(("make", "partial"), ODD.values(), ids=ODD)
def test_odd_values_give_a_small_canonical_manifest(make, partial):
    value = make()
    env, config = env_fingerprint(reward=len, value=value), config_fingerprint({"value": value})
    for found in (env, config):
        assert len(found.manifest) < 50_000
        assert rfc8785.dumps(json.loads(found.manifest)) == found.manifest
        assert pickle.loads(pickle.dumps(found)) == found
    assert partial in (None, env.partial)


SCALARS = st.none() | st.booleans() | st.integers() | st.binary(max_size=3) | st.text("ab$\ud800", max_size=3)
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner) | st.dictionaries(SCALARS, inner, max_size=3),
    max_leaves=5,
)


@given(st.lists(VALUES, max_size=20, unique_by=repr))
def test_different_values_never_share_a_digest(values):
    assert len({env_fingerprint(value=[value]).digest for value in values}) == len(values)


def test_a_tensor_counts_by_content():
    torch = pytest.importorskip("torch")

    def fingerprint(bias):
        layer = torch.nn.Linear(1, 1, dtype=torch.bfloat16)
        torch.nn.init.ones_(layer.weight)
        torch.nn.init.constant_(layer.bias, bias)
        return env_fingerprint(reward=layer)

    assert not fingerprint(1).partial
    assert fingerprint(1) == fingerprint(1) != fingerprint(2)
