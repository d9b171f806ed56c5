"""A judge on loopback, which speaks OpenAI's chat API."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


@contextmanager
def serving(answer):
    """Yield the server's `url`, and the `requests` and `headers` that it has received.

    `answer` is given a request's message. It returns the reply's text, a status with a body, or None to hang up.
    """
    judge = SimpleNamespace(requests=[], headers=[])

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            judge.requests.append(request)
            judge.headers.append(self.headers)
            reply = answer(request["messages"][-1]["content"])
            if reply is None:
                return
            if isinstance(reply, str):
                reply = 200, json.dumps({"choices": [{"message": {"content": reply}, "finish_reason": "stop"}]})
            status, body = reply
            with suppress(ConnectionError):
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(body.encode())))
                self.end_headers()
                self.wfile.write(body.encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        judge.url = f"http://127.0.0.1:{server.server_port}/v1"
        try:
            yield judge
        finally:
            server.shutdown()
