"""A small HTTP server on loopback, which stands in for a webhook, a judge or a remote sandbox."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextlib.contextmanager
def serving(reply):
    """`reply` takes a request's JSON, and gives a body, or (status, headers, body). Yields the server."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append(request)
            server.headers.append((self.path, dict(self.headers)))
            answer = reply(request)
            status, headers, body = answer if isinstance(answer, tuple) else (200, {}, answer)
            data = json.dumps(body).encode()
            with contextlib.suppress(OSError):
                self.send_response(status)
                for name, value in (headers | {"Content-Length": str(len(data))}).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(data)

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    server = Server(("127.0.0.1", 0), Handler)
    server.url, server.requests, server.headers = f"http://127.0.0.1:{server.server_port}", [], []
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


def in_turn(*replies):
    """One after another, and then the last for ever."""
    left = list(replies)
    return lambda request: left.pop(0) if len(left) > 1 else left[0]


def completion(content):
    return {"choices": [{"message": {"role": "assistant", "content": content}}]}
