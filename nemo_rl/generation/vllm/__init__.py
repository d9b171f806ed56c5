"""Generation with vLLM. It is an extra, and slow to import, so only its actors load the engine."""
