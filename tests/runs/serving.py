"""Starts a real `nibble serve` process, and talks to it through OpenAI's own client."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import openai

import nibble

ROOT = Path(__file__).parents[2]
ASK = [{"role": "user", "content": "2+2?"}]
TOKEN = "a-token-for-the-tests"


class Server:
    def __init__(self, out, *words, code=ROOT, gpus=0):
        """`code` is the folder that nibble is imported from."""
        command = [sys.executable, "-m", "nibble", "serve", f"out={out}", f"gpus={gpus}", "--port=0", *words]
        self.out, self.process = out, subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=code)
        self.address = re.search(r"http://\S+/v1", self.process.stdout.readline())[0]
        self.openai = openai.OpenAI(base_url=self.address, api_key=TOKEN, max_retries=0)
        self.client = nibble.Client(self.address, TOKEN)

    def chat(self, model="a", messages=ASK, **more):
        return self.openai.chat.completions.create(model=model, messages=messages, **more)

    def group(self, model="a", n=4):
        reply = self.chat(model, n=n)
        return [{"responses": [f"{reply.id}:{c.index}"], "reward": len(set(c.message.content))} for c in reply.choices]

    def post(self, route, body, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        return httpx.post(self.address + route, content=data, headers={"authorization": f"Bearer {TOKEN}"} | headers)

    def versions(self):
        return {model.id: model.version for model in self.openai.models.list()}

    def kill(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        if not self.process.stdout.closed:
            self.process.send_signal(signal.SIGTERM)
            self.process.communicate()
        return self.process.returncode


def adapters(tiny):
    tuning = ["lora.rank=2", "optimizer.lr=3e-3", "sampling.max_new_tokens=12", "placement.precision=fp32"]
    return (f"model={tiny}", *tuning, "schedule.max_staleness=1", "--adapter=a", "--adapter=b", f"--token={TOKEN}")
