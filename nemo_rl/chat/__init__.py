"""Chat templates, special tokens, reasoning, and parsing tool calls."""
