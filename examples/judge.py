"""Trains against a judge that ranks each group. Give it an OpenAI-compatible endpoint and a model's name:

    python examples/judge.py http://localhost:8000/v1 MODEL

With neither, it starts a stand-in on this machine, which is no language model: it just prefers short answers.
"""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import nibble
from nibble.env import Judge


class StandIn(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        shown = json.loads(request["messages"][-1]["content"])
        scores = [
            {
                "id": item["id"],
                "reasoning": f"{len(item['answer'])} characters",
                "score": 1 / (1 + len(item["answer"]) / 40),
            }
            for item in shown.get("answers") or [shown | {"id": 1}]
        ]
        content = json.dumps({"scores": scores} if "answers" in shown else scores[0])
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": content}}]}).encode())

    def log_message(self, *_: object) -> None:
        pass


if len(sys.argv) == 3:
    url, model = sys.argv[1:]
else:
    server = ThreadingHTTPServer(("127.0.0.1", 0), StandIn)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url, model = f"http://127.0.0.1:{server.server_port}/v1", "stand-in"

run = nibble.train(
    model="smollm2-135m",
    reward=Judge(model, "The answer is right, and as short as it can be.", base_url=url).rank,
    dataset=[f"What is the capital of {country}?" for country in ("France", "Japan", "Peru", "Kenya")],
    sampling={"max_new_tokens": 20},
    batch={"prompts": 2, "answers_per_prompt": 4},
    schedule={"updates": 3},
)
run.watch()
print(run.wait().report())
print(run.sql("select reward, parts ->> 'reasoning' as reasoning, completion from rollouts limit 4").to_string())
