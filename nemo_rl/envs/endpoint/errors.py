"""The errors with which the endpoint refuses a request, and their JSON for OpenAI's and Anthropic's clients."""

from typing import Any

from nemo_rl.chat.rendering import sanitize_text

_MAX_CHARACTERS = 1000  # of a message, which may quote the request
_ANTHROPIC_TYPES = {401: "authentication_error", 404: "not_found_error", 500: "api_error"}  # by HTTP status


class ApiError(Exception):
    """Refuses a request with an HTTP `status`. `code` and `param` are the fields of OpenAI's error object."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(sanitize_text(message[:_MAX_CHARACTERS]))  # the run also prints and stores the message
        self.status = status
        self.code = code
        self.param = param and sanitize_text(param[:_MAX_CHARACTERS])

    def for_openai(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(self)}}


class ContextOverflow(ApiError):
    """The prompt leaves no room for a turn. Agents compact their history when they read their provider's words."""

    def __init__(self, token_count: int, max_length: int, param: str) -> None:
        message = f"This model's maximum context length is {max_length} tokens. The input exceeds the context window."
        super().__init__(400, message, "context_length_exceeded", param)
        self._anthropic_message = f"prompt is too long: {token_count} tokens > {max_length - 1} maximum"

    def for_anthropic(self) -> dict[str, Any]:
        return ApiError(self.status, self._anthropic_message).for_anthropic()


class ThreadUnsupported(ApiError):
    """A request has a `thread`. Anthropic's `tool_runner` adds one, and goes on without it when it reads this error."""

    def __init__(self) -> None:
        message = "thread: This field is not supported. Send all messages in each request."
        super().__init__(400, message, "thread_unsupported_request", "thread")

    def for_anthropic(self) -> dict[str, Any]:
        body = super().for_anthropic()
        body["error"]["details"] = {"error_code": self.code}
        return body


def invalid_key_error() -> ApiError:
    """Return the error for a request whose API key belongs to no running episode."""
    return ApiError(401, "Incorrect API key. A key is valid only until its episode ends.", "invalid_api_key")


def invalid_value(path: str, cause: str) -> ApiError:
    """Return the error for the field at `path`, such as `input.0.role`. An empty path stands for the whole body."""
    return ApiError(400, f"{path or 'The body'}: {cause}.", "invalid_value", path or None)


def unsupported(path: str, cause: str) -> ApiError:
    """Return the error for a field that is valid in its protocol, but asks for something that the endpoint lacks."""
    return ApiError(400, f"{path}: {cause}.", "unsupported_value", path)
