from urllib.error import HTTPError

from nemo_rl.compat.http_clients import quotes_status
from nemo_rl.errors import first_line


def test_urllibs_error_quotes_its_status():
    """tests/envs/test_agent.py checks the same of OpenAI's client, against the real endpoint."""
    message = first_line(HTTPError("", 413, "Too Large", {}, None))
    assert quotes_status(message, [400, 413]) and not quotes_status(message, [400])


def test_a_longer_number_is_no_status():
    assert not quotes_status("the tool read 14000 tokens", [400])
