import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from nemo_rl.errors import UserError
from nemo_rl.nn.outputs import OutputSpec
from nemo_rl.nn.sampling import Sampling


def test_the_cut_and_its_gradient_match_transformers():
    torch.manual_seed(0)
    logits = torch.randn(30, 50, requires_grad=True)
    expected = TopPLogitsWarper(0.8)(None, TopKLogitsWarper(10)(None, logits / 0.7)).log_softmax(-1)
    sampling = Sampling(0.7, top_k=10, top_p=0.8)
    torch.testing.assert_close(sampling.apply(logits).log_softmax(-1), expected)
    rows, labels = expected.isfinite().nonzero().unbind(1)
    scores = OutputSpec(sampling).compute(logits, rows, labels[:, None])["logprobs"]
    torch.testing.assert_close(scores, expected[rows, labels])
    torch.testing.assert_close(*(torch.autograd.grad(s.sum(), logits) for s in (scores, expected[rows, labels])))


@pytest.mark.parametrize("sampling", [Sampling(top_k=2), Sampling(top_p=0.7)])
def test_a_token_outside_the_cut_is_counted_in(sampling):
    logits = torch.tensor([[0.5, 0.3, 0.15, 0.05]]).log().requires_grad_()
    scores = OutputSpec(sampling).compute(logits, torch.tensor([0, 0]), torch.tensor([[0], [3]]))["logprobs"]
    assert scores.exp().tolist() == pytest.approx([0.5 / 0.8, 0.05 / 0.85])
    assert torch.autograd.grad(scores.sum(), logits)[0].isfinite().all()


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("temperature", [-1, float("nan"), float("inf"), "1", None, True]),
        ("top_k", [0, -1, 2.5, True]),
        ("top_p", [0, 1.5, float("nan"), None]),
    ],
)
def test_values_out_of_range_are_refused(name, values):
    for value in values:
        with pytest.raises(UserError, match=f"{name} must be"):
            Sampling(**{name: value})
