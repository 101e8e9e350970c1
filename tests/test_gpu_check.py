import subprocess
import sys
from pathlib import Path


def test_the_small_form_of_the_gpu_check_runs_every_trial():
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--small"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for line in ("| learner, rollouts of 1,024", "| decoding 8", "trained tokens/s", "gap", "gpu-check passed"):
        assert line in done.stdout
