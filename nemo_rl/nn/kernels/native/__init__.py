"""Fused kernels for a CPU, in float32. They are written in C, which gcc compiles on first use in about a second.

| File | Job |
| --- | --- |
| `library.py` | Compiles, caches and calls the C files |
| `layers.c`, `layers.py` | The operators of `../plain.py`, with their gradients |
| `products.c`, `products.py` | Matrix products with few rows |
| `packed_attention.c`, `attention.py` | Attention over a packed microbatch, with its gradient |
| `decoding_attention.c`, `drawing.c` | The rest of a decoding step |
"""
