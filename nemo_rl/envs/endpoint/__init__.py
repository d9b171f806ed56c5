"""The HTTP endpoint through which users' agents call the model.

`server.py` serves three protocols. Each converts its requests to the `TurnRequest` of `turn_request.py`, and the
model's replies to its responses and events:

- `chat_completions.py`: OpenAI's chat completions.
- `responses.py`, with `responses_input.py`, `response_store.py` and `system_messages.py`: OpenAI's Responses API.
- `anthropic_messages.py`, with `anthropic_input.py`: Anthropic's Messages API.

The rules for turns, limits and retries are the same for all three, and are in `envs/agent.py`.
"""

from nemo_rl.envs.endpoint.server import MAX_BODY_BYTES, Endpoint

__all__ = ["MAX_BODY_BYTES", "Endpoint"]
