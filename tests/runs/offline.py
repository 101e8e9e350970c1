"""Runs a command in a network namespace with no way out: a Ray head node looks for cloud metadata servers."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

WALLS = ["--dev-bind", "/", "/", "--proc", "/proc", "--die-with-parent", "--unshare-net", "--unshare-pid"]


def offline(*command):
    if not shutil.which("bwrap"):
        pytest.skip("needs bubblewrap, to keep the test off the network")
    with tempfile.TemporaryDirectory() as home:  # a short path, since Ray puts sockets there
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        env = {"HOME": home, "RAY_TMPDIR": home, "GLOO_SOCKET_IFNAME": "lo", "RAY_USAGE_STATS_ENABLED": "0"}
        return subprocess.run(["bwrap", *WALLS, *command], env=os.environ | env, capture_output=True, text=True)
