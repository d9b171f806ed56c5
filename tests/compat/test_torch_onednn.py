import pytest
import torch

from nemo_rl.compat import torch_onednn


@pytest.mark.skipif(not torch_onednn.IS_AVAILABLE, reason="needs oneDNN and AVX")
def test_the_private_operator_multiplies():
    left = torch.randn(3, 8)
    right = torch.randn(5, 8)
    torch.testing.assert_close(torch_onednn.linear(left, right), left @ right.T)


@pytest.mark.skipif(not torch_onednn.IS_AVAILABLE, reason="needs oneDNN and AVX")
def test_the_backward_operator_gives_a_weights_gradient():
    gradient = torch.randn(3, 5)
    rows = torch.randn(3, 8)
    actual = torch_onednn.weight_gradient(gradient.to_mkldnn(), rows.to_mkldnn(), torch.empty(5, 8))
    torch.testing.assert_close(actual, gradient.T @ rows)
