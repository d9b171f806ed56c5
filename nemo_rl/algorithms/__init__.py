"""Training loops and evaluation, written against a session."""
