import pytest
import torch

from nemo_rl.nn import head
from nemo_rl.nn.kernels import table
from nemo_rl.nn.memory import peak_bytes
from nemo_rl.nn.outputs import OutputSpec
from nemo_rl.nn.sampling import Sampling
from tests.support.head import head_error


@pytest.mark.parametrize("rows_per_chunk", [1, 7, 1000])
def test_the_head_matches_whole_logits(monkeypatch, rows_per_chunk):
    monkeypatch.setattr(head, "LOGITS_PER_CHUNK", rows_per_chunk * 50)
    assert head_error(rows=40, vocabulary=50) < 1e-5


def test_only_rows_with_targets_are_projected_and_each_once(monkeypatch):
    projected = []
    monkeypatch.setattr(head, "linear", lambda hidden, weight, _: projected.append(len(hidden)) or hidden @ weight.T)
    sources = torch.tensor([3, 9, 3, 3])
    head.Head(torch.randn(11, 4)).outputs(torch.randn(20, 4), sources, torch.arange(4)[:, None], OutputSpec())
    assert projected == [2]


def test_backward_keeps_the_logits_of_one_chunk_at_most(monkeypatch):
    monkeypatch.setattr(head, "LOGITS_PER_CHUNK", 8 * 1000)
    weight, hidden = torch.randn(1000, 4, requires_grad=True), torch.randn(80, 4, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        head.Head(weight).outputs(hidden, torch.arange(80), torch.arange(80)[:, None], OutputSpec())["logprobs"]
    assert sum(saved) < 2 * 8 * 1000


def test_without_targets_the_weights_still_get_a_gradient_of_zero():
    weight, hidden = torch.randn(11, 4, requires_grad=True), torch.randn(3, 4, requires_grad=True)
    none = torch.zeros(0, dtype=torch.long)
    head.Head(weight).outputs(hidden, none, none[:, None], OutputSpec(Sampling(top_k=3, top_p=0.5)))[
        "logprobs"
    ].sum().backward()
    assert not weight.grad.any() and not hidden.grad.any()


def test_the_weight_gradient_of_many_chunks_is_summed_in_float32(monkeypatch):
    """In bfloat16, a sum of equal terms stops growing at 256 of them."""
    monkeypatch.setattr(head, "LOGITS_PER_CHUNK", 2)
    weight, hidden = torch.zeros(2, 1, dtype=torch.bfloat16, requires_grad=True), torch.ones(512, 1)
    outputs = head.Head(weight).outputs(hidden, torch.arange(512), torch.zeros(512, 1, dtype=torch.long), OutputSpec())
    outputs["logprobs"].sum().backward()
    assert weight.grad.flatten().tolist() == [256, -256]


@pytest.mark.parametrize("soft_cap", [None, 3.0])
def test_the_native_kernel_takes_no_more_memory_than_plain_torch(monkeypatch, soft_cap):
    monkeypatch.setattr(head, "LOGITS_PER_CHUNK", 64 * 2000)
    hidden = torch.randn(600, 8, requires_grad=True)

    def peak(kernels):
        def train():
            lm_head = head.Head(torch.randn(2000, 8), soft_cap=soft_cap, kernels=kernels)
            outputs = lm_head.outputs(hidden, torch.arange(600), torch.zeros(600, 1).long(), OutputSpec())
            outputs["logprobs"].sum().backward()

        return peak_bytes(train, torch.device("cpu"))

    assert peak(table.native_kernels()) <= peak(table.PLAIN)
