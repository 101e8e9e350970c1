"""The extras resolve together, and the trainer runs on the oldest versions that they allow."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


@pytest.mark.parametrize("python", ["3.11", "3.12"])
def test_all_extras_resolve_together_for_a_linux_machine_with_gpus(python):
    """uv reads the packages' metadata, and installs nothing."""
    target = ["--python", sys.executable, "--python-version", python, "--python-platform", "x86_64-manylinux_2_35"]
    command = [sys.executable, "-m", "uv", "pip", "compile", "pyproject.toml", "--all-extras", *target]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, env=os.environ | {"UV_NATIVE_TLS": "1"})
    assert done.returncode == 0, done.stderr
    assert {"vllm", "trl", "ray", "fastapi"} <= {line.partition("==")[0] for line in done.stdout.splitlines()}


def test_the_oldest_stack_that_is_tested_is_the_oldest_that_is_allowed():
    oldest = [need.replace(">=", "==") + ".0" for need in EXTRAS["train"] if need.startswith(("torch", "transformers"))]
    assert f"OLDEST := {' '.join(oldest)}\n" in (ROOT / "Makefile").read_text()
