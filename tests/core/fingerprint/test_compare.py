"""The sentences that say how two manifests differ."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nibble.core.fingerprint import config_fingerprint, differences, env_fingerprint


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ({"a": {"lr": 1e-6}}, {"a": {"lr": 2e-6}}, ["setting a.lr changed from 1e-06 to 2e-06"]),
        ({"a": 1}, {"b": "x"}, ["setting a was removed; it was 1", 'setting b was added: "x"']),
        ({"a": 1}, {"a": True}, ["setting a changed from 1 to true"]),
        ({"a": [1, 2]}, {"a": [1, 3]}, ["setting a[1] changed from 2 to 3"]),
        ({"a": [1]}, {"a": [1, 2]}, ["setting a changed from [1] to [1, 2]"]),
        ({"a": 2**60}, {"a": float("inf")}, [f"setting a changed from {2**60} to inf"]),
        ({"a\x1b": 1}, {"a\x1b": 2}, ["setting a\\x1b changed from 1 to 2"]),
        ({"a": 1}, {"a": 1.0}, []),
    ],
)
def test_settings(old, new, said):
    assert differences(config_fingerprint(old).manifest, config_fingerprint(new).manifest) == said


def test_a_long_text_is_shown_where_it_differs():
    old, new = (config_fingerprint({"prompt": "x" * 900 + word + "y" * 900}) for word in ("cat", "dog"))
    [sentence] = differences(old.manifest, new.manifest)
    assert "xcaty" in sentence
    assert "xdogy" in sentence
    assert len(sentence) < 300


CODE = """
WORDS = {"a"}
def clean(a):
    return a.strip()
def reward(a):
    a = clean(a)
    return a in WORDS
"""


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("strip", "lower", ["line 2 of clean changed from `return a.strip()` to `return a.lower()`"]),
        ('{"a"}', '{"b"}', ['value WORDS in reward gained "b"', 'value WORDS in reward lost "a"']),
        ("    a = clean(a)\n", "", ["code clean is no longer used", "line 2 of reward was removed: `a = clean(a)`"]),
        ("    a = c", "    # why\n    a = c", ["line 2 of reward was added: `# why` (comments or layout only)"]),
    ],
)
def test_code(projects, old, new, said):
    before, after = projects.fingerprint(CODE), projects.fingerprint(CODE.replace(old, new))
    assert differences(before.manifest, after.manifest) == said


def test_coverage_that_is_lost_is_said():
    said = differences(env_fingerprint(reward=len).manifest, env_fingerprint().manifest)
    assert said == ["reward was removed; it was builtins.len", "newly uncaptured: no reward or other code was given"]


def test_a_flood_of_differences_is_cut_short():
    old, new = (config_fingerprint({f"k{i}": n for i in range(1000)}) for n in (1, 2))
    said = differences(old.manifest, new.manifest)
    assert len(said) == 201
    assert said[-1] == "more differences are not shown"


@pytest.mark.parametrize("manifest", [b"", b"\xff", b"[]", b"[" * 100_000, b"9" * 10_000, b'{"format":2}'])
def test_a_manifest_that_is_not_one_is_never_the_same(manifest):
    assert differences(config_fingerprint({}).manifest, manifest)


KEYS = st.sampled_from(
    ["$", "$order", "items", "name", "type", "value", "state", "source", "bytecode", "reads", "bases", "\x1b"]
)
WORDS = st.sampled_from(["object", "set", "tuple", "dict", "int", "digest", "code", "(\n\0", "\ud800", "{}"])
SHAPES = st.recursive(
    st.none() | st.booleans() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@given(SHAPES, SHAPES)
def test_any_shape_in_any_place_gives_printable_sentences(first, second):
    places = [
        *(lambda v, key=key: {key: v} for key in ("settings", "roots", "code", "packages", "uncaptured")),
        lambda v: {"code": {"f": v}},
        lambda v: {"code": {"f": {"source": v, "reads": {"x": v}}}},
        *(lambda v, tag=tag: {"settings": {"$": tag, "items": v, "type": v}} for tag in ("set", "object")),
    ]
    for place in places:
        old, new = (json.dumps({"format": 1} | place(value)).encode() for value in (first, second))
        said = differences(old, new)
        assert bool(said) == (old != new)
        assert all(sentence.isprintable() for sentence in said)
