"""Generation with vLLM. vLLM is optional and slow to import, so only an engine's process imports these files."""
