"""The operators that have a fused kernel, each with a plain twin. `table.py` chooses between them."""
