import dataclasses
import enum
import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nibble.core.values import canonical, compact, from_json, to_json
from tests.core.ledger.samples import same, values


@pytest.mark.parametrize("name", ["arrays", "french", "structures", "unicode", "values", "weird"])
def test_canonical_json_matches_the_published_vectors(shared_data, name):
    folder = shared_data / "vectors" / "rfc8785"
    given_value = json.loads((folder / "input" / f"{name}.json").read_bytes())
    assert canonical(given_value) == (folder / "output" / f"{name}.json").read_bytes()


@given(values)
def test_any_value_survives_json(value):
    assert same(from_json(json.loads(compact(to_json(value)).encode())), value)
    assert same(from_json(json.loads(canonical(to_json(value)))), value)


@given(st.sampled_from(["$float", "$int", "$str", "$bytes", "$map", "$repr"]), values)
def test_a_dict_that_looks_like_a_tag_stays_a_dict(tag, body):
    assert same(from_json(to_json({tag: body})), {tag: body})


@given(st.sampled_from(["$float", "$int", "$str", "$bytes", "$map"]), values)
def test_a_malformed_tag_is_no_crash(tag, body):
    decoded = from_json([{tag: to_json(body)}, "next"])
    assert decoded[1] == "next"


def test_tags_are_those_of_the_format_page():
    assert to_json([math.nan, -0.0, 2**64, "a\ud800", b"\x00\x01", {1: "one"}]) == [
        {"$float": "nan"},
        {"$float": "-0.0"},
        {"$int": "18446744073709551616"},
        {"$str": ["a", 55296]},
        {"$bytes": "AAE="},
        {"$map": [[1, "one"]]},
    ]


def test_an_integer_too_long_for_str_survives():
    assert from_json(to_json(10**5000)) == 10**5000


def test_library_types_become_plain_data():
    @dataclasses.dataclass
    class Call:
        name: str

    colour = enum.Enum("Colour", {"RED": "red"}).RED
    mixed = (np.int64(7), np.bool_(False), np.float32(0.5), np.array([[1, 2]]), np.str_("s"), Call("f"), colour)
    assert compact(to_json([mixed, {3, 1}])) == '[[7,false,0.5,[[1,2]],"s",{"name":"f"},"red"],[1,3]]'


def test_what_has_no_data_form_is_marked():
    class Hostile:
        def __repr__(self):
            raise RuntimeError

        def tolist(self):
            raise RuntimeError

    loop = []
    loop.append(loop)
    deep = []
    for _ in range(5000):
        deep = [deep]
    assert to_json(Hostile()) == {"$repr": "<Hostile whose repr raised RuntimeError>"}
    assert to_json(loop) == [{"$repr": "<list that contains itself>"}]
    assert "nested more than 64 deep" in compact(to_json(deep))
