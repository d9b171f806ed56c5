"""Fused kernels for a CPU, in float32. They are written in C, which gcc compiles on first use in about a second.

| File | Job |
| --- | --- |
| `library.py` | Compiles, caches and calls the C files |
| `layers.c`, `layers.py` | The operators of `../plain.py`, with their gradients |
| `products.c`, `products.py` | Matrix products with few rows |
| `attention.c` | Attention in a decoding step |
"""
