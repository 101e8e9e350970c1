"""A loop whose sandbox breaks at step 30. Its reward curve would barely show it; the monitor does. Needs no model."""

import contextlib
import random
import tempfile
import time

import nibble

chance = random.Random(0)


def run_in_sandbox(step: int) -> float:
    if chance.random() < (0.16 if step >= 30 else 0.01):
        raise nibble.SandboxError(f"image runner-{chance.randrange(9)} not found")
    return float(chance.random() < 0.3 + step / 200)


out = tempfile.mkdtemp(prefix="broken-sandbox-")
with nibble.record(out, config={"gpus": 64}) as rec:
    for step in range(200):
        for number in range(256):
            with contextlib.suppress(nibble.SandboxError), rec.rollout(step=step, group=number // 8) as ro:
                ro.completion = f"print({number})"
                ro.reward = run_in_sandbox(step)
        rec.end_step(step)
        time.sleep(0.2)  # in place of an update
        if rec.alarmed:
            rec.close("stopped", "the monitor raised an alarm")
            break

print(nibble.open(out).report())
