"""The policy worker for transformers models, on FSDP2."""
