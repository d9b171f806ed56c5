"""Sampling completions from a model: token ids in, token ids and logprobs out.

`protocol.py` defines requests, completions and the `Engine` interface, and `sampler.py` is the driver's handle on the
engines. `backends.py` chooses between the two engines: `vllm/` and `transformers_engine.py`.
"""
