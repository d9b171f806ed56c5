"""An agent that lends its episode to the test, so that the test itself can be the endpoint's client.

The episode's process imports this module, so it imports nothing that needs torch.
"""

import json
import socket


def agent(base_url, api_key, row):
    """Send the test the URL and the key, and return the reward that the test sends back."""
    with socket.create_connection(("127.0.0.1", row["port"])) as connection:
        connection.sendall(json.dumps([base_url, api_key]).encode() + b"\n")
        return json.loads(connection.makefile().readline())
