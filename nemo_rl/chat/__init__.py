"""Between conversations and tokens: chat templates, special tokens, reasoning, and parsing tool calls.

`tokenizer.py` encodes text, `template.py` renders a conversation, and `conversation.py` combines the two into tokens
with loss weights. In the other direction, `reply_parser.py` turns sampled tokens into a message. The package knows
nothing of files, rows or environments.
"""
