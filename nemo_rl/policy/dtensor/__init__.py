"""The DTensor worker, which trains any transformers model under FSDP2. Start reading at `worker.py`."""
