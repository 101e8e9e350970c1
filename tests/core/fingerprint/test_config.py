"""Settings give one digest however they are spelled, and the public manifest holds no secret."""

import argparse
import dataclasses
import enum
import functools
import hashlib
import types
from pathlib import Path

import numpy as np
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nibble.core.fingerprint import config_fingerprint


class Algorithm(enum.Enum):
    GRPO = "grpo"


@dataclasses.dataclass
class Data:
    lr: float = 0.5
    algorithm: Algorithm = Algorithm.GRPO
    files: tuple = (Path("a/b"),)


class Model(pydantic.BaseModel):
    lr: float = 0.5
    algorithm: Algorithm = Algorithm.GRPO
    files: list[Path] = [Path("a/b")]


class Plain:
    lr = 0.5

    def __init__(self):
        self.algorithm, self.files, self._cache = "grpo", ["a/b"], object()


SETTINGS = {"lr": 0.5, "algorithm": "grpo", "files": ["a/b"]}


@pytest.mark.parametrize(
    "config",
    [
        SETTINGS,
        SETTINGS | {"lr": np.float32(0.5), "files": np.array(["a/b"]), "algorithm": np.str_("grpo")},
        SETTINGS | {"out": "runs/b", "resume": True, "output_dir": "x"},
        types.MappingProxyType(SETTINGS),
        argparse.Namespace(**SETTINGS),
        Data(),
        Model(),
        Model(lr=0.5),
        Plain(),
        type("Settings", (), SETTINGS),
    ],
)
def test_every_spelling_gives_the_documented_manifest(config):
    expected = (
        b'{"fingerprint":"config","format":1,"settings":{"algorithm":"grpo","files":["a/b"],"lr":0.5},"uncaptured":[]}'
    )
    found = config_fingerprint(config)
    assert (found.manifest, found.partial) == (expected, False)
    assert found.digest == hashlib.sha256(expected).hexdigest()


def test_no_config_is_no_settings():
    assert config_fingerprint(None) == config_fingerprint({})


@given(st.dictionaries(st.text(max_size=4) | st.integers(), st.floats() | st.text(max_size=4)), st.randoms())
def test_key_order_changes_nothing(section, random):
    shuffled = dict(random.sample(list(section.items()), len(section)))
    assert config_fingerprint({"s": shuffled}) == config_fingerprint({"s": section})


def test_different_values_give_different_digests():
    values = [None, True, 1, "1", b"1", [1], {1: 1}, {"1": 1}, 2**53, 2**53 + 1, 1e300, "\ud800", "\\ud800"]
    values += [float("nan"), float("inf"), "nan", {"$": "float", "value": "nan"}, len, max]
    values += [functools.partial(max, 1), functools.partial(max, 2), np.eye(2), np.eye(3)]
    values += [[*range(9000), n] for n in (1, 2)]
    found = [config_fingerprint({"x": value}) for value in values]
    assert not any(fingerprint.partial for fingerprint in found)
    assert len({fingerprint.digest for fingerprint in found}) == len(values)


@pytest.mark.parametrize(
    "holding",
    [
        lambda key: {"judge": {"api_key": key}},
        lambda key: {"HF_TOKEN": key, "token": key, "clientSecret": key, "db_password": key},
        lambda key: {"wandb_key": key * 3, "api_keys": [key]},
        lambda key: {"monitor": {"webhook": f"http://alerts.internal/{key}"}},
        lambda key: {"notify": f"https://hooks.slack.com/services/T0/B0/{key}"},
        lambda key: {"url": f"https://me:{key}@example.org/v1?access_token={key}&n=1"},
        lambda key: {"note": f"use sk-{key * 3} here"},
        lambda key: {"argv": ["train.py", "--api-key", key, "--lr", "1"]},
        lambda key: {"argv": [f"--api-key={key}"], "command": f"serve --hf-token {key} --port 1"},
        lambda key: {"headers": [("Authorization", key)]},
        lambda key: {f"sk-{key * 3}": 1},
        lambda key: {"login": pydantic.SecretStr(key)},
    ],
)
def test_a_secret_is_left_out_and_rotating_it_changes_nothing(holding):
    old, new = config_fingerprint(holding("Tr0ub4dor")), config_fingerprint(holding("c0rrectHorse"))
    assert b"Tr0ub4dor" not in old.manifest
    assert old == new


def test_innocent_settings_are_kept():
    settings = {
        "max_new_tokens": 512,
        "micro_tokens": 4096,
        "eos_token": "endoftext",
        "pad_token": "<pad>",
        "tokenizer": "Qwen/Qwen3-0.6B",
        "revision": hashlib.sha1(b"").hexdigest(),
        "dataset_digest": hashlib.sha256(b"").hexdigest(),
        "cache_key": hashlib.sha256(b"").hexdigest(),
        "prompt_key": "question",
        "api_key_env": "OPENAI_API_KEY",
        "api_key": None,
        "token": True,
        "author": "me",
        "loss_type": "per_token",
        "base_url": "http://127.0.0.1:8000/v1",
    }
    assert config_fingerprint(settings).read()["settings"] == settings


def test_a_value_that_cannot_be_read_is_listed_without_its_address():
    found = config_fingerprint({"a": {"b": [object()]}})
    assert found.partial
    assert found.read()["uncaptured"] == ["a.b[0] (object) has no readable value"]
    assert found == config_fingerprint({"a": {"b": [object()]}})
