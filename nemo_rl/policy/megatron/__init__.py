"""The Megatron worker, which adds pipeline parallelism for a few model families. Start reading at `worker.py`.

Megatron-Core is an optional dependency. Only `mapping`, `source`, `stages` and the table in `families` can be imported
without it. Before importing the other modules, call `compat.megatron_import.import_megatron`.
"""
