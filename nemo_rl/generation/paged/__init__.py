"""The fast decoder, for Llama and its close relatives. Start at `decoder.py`.

| File | Job |
| --- | --- |
| `decoder.py` | Rows of tokens: prefilling, extending and forking them |
| `store.py` | The keys and values of all rows, with one slot for each token |
| `model.py` | The model's layers, written once for any set of operators |
| `torch_operators.py` | Those operators in torch |
| `step.py` | Recording a decoding step once, and replaying it |
| `cpu_step.py` | A recording as a list of calls into C |
| `cuda_step.py` | A recording as a CUDA graph, with the kernel of `triton_attention.py` |
"""
