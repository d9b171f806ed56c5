"""Fitting a request's system and developer messages to a chat template."""

from dataclasses import replace
from itertools import takewhile

from nemo_rl.chat.messages import Conversation, Message
from nemo_rl.chat.template import Template
from nemo_rl.chat.tokenizer import Encoder
from nemo_rl.envs.endpoint.turn_request import TurnRequest
from nemo_rl.errors import UserError


def has_developer_role(encoder: Encoder) -> bool:
    """Whether the chat template knows the role `developer`. If not, such a message gets the role `system`."""
    return "developer" in str(encoder.tokenizer.chat_template)


def with_joined_instructions(request: TurnRequest, encoder: Encoder) -> TurnRequest:
    """Join the system and developer messages that open a request, if the chat template would refuse them apart."""
    leading = list(takewhile(_is_instruction, request.messages))
    if len(leading) < 2 or _template_takes([message["role"] for message in leading], encoder):
        return request
    joined = {"role": "system", "content": "\n\n".join(message["content"] for message in leading)}
    return replace(request, messages=[joined, *request.messages[len(leading) :]])


def _is_instruction(message: Message) -> bool:
    return message["role"] in ("system", "developer") and isinstance(message["content"], str)


def _template_takes(roles: list[str], encoder: Encoder) -> bool:
    """Whether the chat template renders all messages of a conversation that opens with these roles."""
    if not has_developer_role(encoder):
        roles = ["system"] * len(roles)
    messages = [{"role": role, "content": "Hello."} for role in [*roles, "user"]]
    try:
        template = Template.of(encoder, Conversation(messages), "the request")
        template.check_whole(template.render(add_generation_prompt=True))
    except UserError:
        return False
    return True
