"""Fixtures that every test folder shares."""

import os
from pathlib import Path

import pytest
from hypothesis import settings

# Tests run side by side, and OpenMP's threads spin while they wait for a core.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def scratch_home(tmp_path_factory):
    """No test touches the user's own signing key."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NIBBLE_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the reference data is not beside this checkout, in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from tests.tiny import save_tiny

    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def vllm():
    """The command: NIBBLE_TEST_VLLM, or the one on PATH."""
    from nibble.trainer.placement.vllm_command import find_command

    if command := find_command(os.environ.get("NIBBLE_TEST_VLLM")):
        return command
    pytest.skip("needs vLLM: put its command on PATH, or name it in NIBBLE_TEST_VLLM")


@pytest.fixture(scope="session")
def wide(tmp_path_factory):
    """A tiny model whose heads are of a size that vLLM has kernels for."""
    from tests.tiny import save_tiny

    shape = {"hidden_size": 128, "num_attention_heads": 2, "initializer_range": 0.05}
    return save_tiny(tmp_path_factory.mktemp("wide"), "qwen2", **shape)
