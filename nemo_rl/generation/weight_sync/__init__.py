"""Bringing a model's newest weights to its generation engines (a *refit*), and handing over the GPUs that they share.

`sync.py` orders the steps, and `transfer.py` moves the weights in the buckets of `buckets.py`. Between Ray actors, the
buckets travel through shared memory (`ipc.py`) or in broadcasts (`broadcast.py`).
"""
