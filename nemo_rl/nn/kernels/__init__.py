"""Operators that have both a fused kernel and a reference implementation in plain torch.

Start at `table.py`, which chooses between the two for a worker.

| Operators | Plain torch | Fused |
| --- | --- | --- |
| Norms, RoPE, activations and the output head | `plain.py` | `fused.py` on a GPU, `native/` on a CPU |
| The convolution and recurrences of hybrid models | `recurrent.py` | `fused_recurrent.py` |

`check.py` compares a fused kernel with its reference when a worker starts.
"""
