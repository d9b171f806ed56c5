"""The modules from which a family builds its decoder layers, on packed rows with shared prefixes.

Megatron's attention, Mamba and expert layers either need Transformer Engine and other GPU-only packages, or cannot
share prefixes. So only the tensor-parallel linear layers inside these modules are Megatron's. A module gets its
parameters from a `LayerBuilder`.

Hidden states are [rows, hidden]. Under sequence parallelism, a rank has its slice of the rows between two blocks, and
all rows from a column-parallel linear layer to the next row-parallel one.
"""
