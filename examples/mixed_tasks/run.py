"""Train on math, code and a judged task in one run. The code task needs bubblewrap. From the top of the clone:

    uv run python examples/mixed_tasks/run.py [key=value ...]

A small server on this machine stands in for the judge, so that the example needs no second model.
"""

import json
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from nemo_rl.cli import main

CONFIG = Path(__file__).with_name("config.yaml")
MAX_WORDS = 20


class StandInJudge(BaseHTTPRequestHandler):
    """Answers the question in config.yaml by two rules, through OpenAI's chat API."""

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        question = request["messages"][-1]["content"]
        note = "".join(re.findall(r"<note>(.*)</note>", question, re.DOTALL))
        score = 0.0
        if "thank" in note.lower():
            score = 1.0 if len(note.split()) <= MAX_WORDS else 0.5
        reply = {"choices": [{"message": {"role": "assistant", "content": f"Score: {score}"}, "finish_reason": "stop"}]}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, format: str, *arguments: object) -> None:
        """Print nothing for a request."""


class JudgeServer(ThreadingHTTPServer):
    request_queue_size = 64  # the job sends many requests at once


if __name__ == "__main__":
    server = JudgeServer(("127.0.0.1", 0), StandInJudge)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}/v1"
    sys.exit(main(["grpo", "--config", str(CONFIG), f"env.judge.base_url={address}", *sys.argv[1:]]))
