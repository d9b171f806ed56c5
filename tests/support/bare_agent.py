"""One request to the endpoint, without a client that takes time to import."""

import json
import time
import urllib.request


def ask(base_url, api_key):
    body = json.dumps({"messages": [{"role": "user", "content": "hi"}], "seed": time.monotonic_ns()}).encode()
    headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
    with urllib.request.urlopen(urllib.request.Request(f"{base_url}/chat/completions", body, headers)) as response:
        return json.load(response)["choices"][0]["message"]["content"]
