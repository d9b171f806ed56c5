"""The Megatron worker, which adds pipeline parallelism for some model families. Start reading at `worker.py`.

Megatron-Core is an optional dependency, which `model`, `optimizer` and the modules that use them import.
Before importing one of these, call `compat.megatron_import.import_megatron`.
"""
