import torch

from nemo_rl.compat.safetensors_dtypes import DTYPES_BY_NAME, NAMES_BY_DTYPE


def test_the_private_table_maps_header_names_to_dtypes():
    assert DTYPES_BY_NAME["BF16"] is torch.bfloat16
    assert NAMES_BY_DTYPE[torch.float8_e4m3fn] == "F8_E4M3"
