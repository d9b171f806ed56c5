"""The names of dtypes in the header of a safetensors file, for `nn/weight_files.py`. The library's table is private."""

from safetensors.torch import _TYPES

# The table has None for a dtype that the installed torch lacks.
DTYPES_BY_NAME = {name: dtype for name, dtype in _TYPES.items() if dtype is not None}
NAMES_BY_DTYPE = {dtype: name for name, dtype in DTYPES_BY_NAME.items()}
