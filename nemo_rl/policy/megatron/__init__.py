"""The policy worker on Megatron-Core. Only `importing`, `mapping` and `source` can be imported without it."""
