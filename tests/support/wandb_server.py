"""As much of a W&B server, on loopback, as the real client needs to log and resume one run."""

import gzip
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serving():
    """The server has a `url`, and the `history` that it was sent."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.url, server.history = f"http://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        history = self.server.history
        history += map(json.loads, request.get("files", {}).get("wandb-history.jsonl", {}).get("content", []))
        name = (request.get("variables") or {}).get("name")
        project = {"id": "1", "name": "project", "entity": {"id": "1", "name": "team"}}
        run = {"id": "1", "name": name, "displayName": name, "config": "{}", "project": project}
        earlier = run | {
            "historyLineCount": len(history),
            "historyTail": json.dumps(list(map(json.dumps, history[-1:]))),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
            "summaryMetrics": "{}",
            "wandbConfig": '{"t": 1}',
        }
        data = {
            "viewer": {"id": "1", "entity": "team", "username": "team", "teams": {"edges": []}},
            "model": project | {"bucket": earlier if history else None},
            "createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []},
            "upsertBucket": {"bucket": run, "inserted": not history},
        }
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"data": data}).encode())

    def log_message(self, *_):
        pass
