"""The CPU's kernels against float64, as gcc builds them for this machine and for older ones."""

import platform

import pytest
import torch

from nemo_rl.nn import attention
from nemo_rl.nn.kernels import table
from nemo_rl.nn.kernels.native import layers, library, products
from nemo_rl.nn.sampling import Sampling
from tests.support import oracle, tiny
from tests.support.attention import attention_error, forest
from tests.support.engines import Asked, engine_for, sampled
from tests.support.layouts import parse
from tests.support.training import TOLERANCE, Case, config, packed

COMPILERS = ["gcc", "gcc -mno-avx512f", "gcc -mno-avx"] if platform.machine() == "x86_64" else ["gcc"]


def forget_the_library():
    for cached in (library.load, products.fault, table.fused_faults):
        cached.cache_clear()


@pytest.fixture(scope="module", params=COMPILERS)
def each_build(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", request.param)
        forget_the_library()
        yield
    forget_the_library()


@pytest.fixture
def unloaded():
    forget_the_library()
    yield
    forget_the_library()


def worst_error(kernel, exact, *inputs):
    """Of the outputs and of the inputs' gradients. The kernel gets copies, which it may overwrite."""
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    exact_leaves = [tensor.double().requires_grad_() for tensor in inputs]
    actual = kernel(*(leaf.clone() for leaf in leaves))
    expected = exact(*exact_leaves)
    direction = torch.randn_like(actual)
    actual.backward(direction)
    expected.backward(direction.double())
    pairs = [(actual, expected), *((a.grad, b.grad) for a, b in zip(leaves, exact_leaves, strict=True))]
    return max(oracle.error(*pair) for pair in pairs)


@pytest.mark.usefixtures("each_build")
class TestEachBuild:
    @pytest.fixture(autouse=True)
    def _seeded(self):
        torch.manual_seed(0)

    @pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (3, 5), (16, 6), (75, 29), (576, 193)])
    def test_a_product_is_right_and_no_row_depends_on_the_others(self, inputs, outputs):
        rows, weight = torch.randn(13, inputs), torch.randn(outputs, inputs)
        together = products.product(rows, weight)
        assert oracle.error(together, rows.double() @ weight.double().T) < 1e-6
        for count in range(6):
            assert torch.equal(products.product(rows[1 : 1 + count], weight), together[1 : 1 + count])

    @pytest.mark.parametrize("shape", [(1, 7), (3, 50, 67)])
    @pytest.mark.parametrize("offset", [0.0, 1.0])
    def test_rms_norm(self, shape, offset):
        def exact(states, weight):
            return states / (states.square().mean(-1, keepdim=True) + 0.1).sqrt() * (offset + weight)

        def kernel(states, weight):
            return layers.rms_norm(states, weight, 0.1, offset)

        assert worst_error(kernel, exact, torch.randn(shape), torch.randn(shape[-1])) < 1e-6

    @pytest.mark.parametrize("rotary_dim", [6, 40])
    def test_rope_on_strided_heads(self, rotary_dim):
        angles = torch.randn(5, rotary_dim // 2)

        def exact(states):
            first, second, rest = states.split([rotary_dim // 2, rotary_dim // 2, 40 - rotary_dim], -1)
            turned = torch.complex(first, second) * torch.exp(1j * angles.double())[:, None]
            return torch.cat([turned.real, turned.imag, rest], -1)

        def kernel(states):
            both = angles.repeat(1, 2)
            return torch.cat(layers.rope(states[:, :, :3], states[:, :, 3:], both.cos(), both.sin()), 2)

        assert worst_error(kernel, exact, torch.randn(2, 5, 4, 40)) < 1e-6

    @pytest.mark.parametrize("scale", [1, 200])
    def test_swiglu_apart_and_joined(self, scale):
        def exact(both):
            gate, up = both.chunk(2, -1)
            return gate / (1 + (-gate).clamp(max=300).exp()) * up

        both = scale * torch.randn(3, 2, 70)
        assert worst_error(layers.joined_swiglu, exact, both) < 1e-6
        assert worst_error(lambda both: layers.swiglu(*both.chunk(2, -1)), exact, both) < 1e-6

    @pytest.mark.parametrize(("temperature", "margin"), [(1.0, 0), (0.5, 8), (1.0, 200)])
    def test_the_log_softmax_with_several_targets_in_a_row(self, temperature, margin):
        rows, labels = torch.tensor([0, 2, 2, 2]), torch.tensor([9000, 1, 1, 16_500])
        logits = torch.randn(3, 20_000) + 30
        logits[0, 9000] += margin

        def exact(logits):
            scaled = logits[:, :17_001] / temperature
            softmax = torch.distributions.Categorical(logits=scaled)
            return torch.cat([softmax.logits[rows, labels], scaled.logsumexp(-1), softmax.entropy()])

        def kernel(logits):
            return torch.cat(layers.log_softmax(logits[:, :17_001], rows, labels, temperature, True))

        assert worst_error(kernel, exact, logits) < 2e-6

    def test_a_nan_reaches_its_row_alone_and_minus_infinity_is_a_probability_of_zero(self):
        logits = torch.zeros(3, 40)
        logits[0, 7] = torch.nan
        logits[1, 20:] = -torch.inf
        logits.requires_grad_()
        logprobs, _, entropies = layers.log_softmax(logits.clone(), torch.arange(3), torch.arange(3), 1.0, True)
        expected = torch.tensor([torch.nan, 20, 40]).log()
        torch.testing.assert_close((-logprobs, entropies), (expected, expected), equal_nan=True)
        (logprobs + entropies).sum().backward()
        assert logits.grad.isnan().any(1).tolist() == [True, False, False]
        assert layers.joined_swiglu(logits.detach()[[0, 2]]).isnan().sum(1).tolist() == [1, 0]

    @pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(3, 1, 64), (2, 2, 128)])
    @pytest.mark.parametrize(("window", "chunk"), [(None, None), (1, None), (70, None), (None, 50)])
    def test_packed_attention(self, monkeypatch, heads, kv_heads, head_dim, window, chunk):
        monkeypatch.delattr(attention, "scaled_dot_product_attention")
        sizes = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim}
        segments, sequences = forest(True, prompt=100, completion=45)
        assert attention_error(segments, sequences, window, None, chunk=chunk, fused=True, **sizes) < 1e-5

    @pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(7, 1, 72), (4, 2, 64)])
    def test_decoding_past_one_block_of_keys(self, model_folder, heads, kv_heads, head_dim):
        folder = model_folder("qwen3", num_attention_heads=heads, num_key_value_heads=kv_heads, head_dim=head_dim)
        engine = engine_for(folder)
        assert type(engine._decoder).__name__ == "PagedDecoder"
        groups = [Asked(tiny.tokens(length, length), 2, 8, length) for length in (1, 92, 200)]
        sequences, masks, logprobs = sampled(engine, Sampling(), groups)
        assert oracle.error(logprobs, torch.cat(oracle.all_logprobs(oracle.load(folder), sequences, masks))) < 1e-5


def test_attention_with_more_threads_than_key_heads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    assert attention_error(*forest(True), None, None, head_dim=64, fused=True) < 1e-5


def test_shapes_and_dtypes_that_would_be_misread_are_refused():
    with pytest.raises(ValueError, match="shapes"):
        layers.swiglu(torch.ones(2, 8), torch.ones(1, 8))
    with pytest.raises(ValueError, match="shapes"):
        products.product(torch.ones(2, 8), torch.ones(3, 9))
    with pytest.raises(TypeError, match="bfloat16"):
        layers.rms_norm(torch.ones(2, 8), torch.ones(8).bfloat16(), 1e-6)


@pytest.mark.parametrize("layout", ["dtensor recompute", "megatron"])
def test_a_worker_calls_every_kernel_and_matches_the_oracle(one_rank, model_folder, monkeypatch, layout):
    settings = config(model_folder("qwen3", head_dim=64), **parse(layout)[1] | packed(500))
    workers = one_rank.build(settings)
    called = set()
    bind = library.bind
    monkeypatch.setattr(library, "bind", lambda name, *arguments: called.add(name) or bind(name, *arguments))
    Case.of(settings.model_name, *tiny.conversations()).check(workers, settings)
    assert called >= {"rope", *(f"{name}_backward" for name in ("rms_norm", "swiglu", "softmax", "packed_attention"))}


@pytest.mark.parametrize(("compiler", "cause"), [("no-such-gcc", "cannot be run"), ("gcc -include lost.h", "lost.h")])
@pytest.mark.usefixtures("unloaded")
def test_without_a_compiler_training_and_sampling_say_why_and_stay_exact(
    one_rank, model_folder, monkeypatch, caplog, compiler, cause
):
    monkeypatch.setenv("CC", compiler)
    settings = config(model_folder())
    workers = one_rank.build(settings)
    assert cause in workers.call("capabilities")[0].kernel_fallback
    Case.of(settings.model_name, *tiny.conversations()).check(workers, settings)

    sequences, masks, logprobs = sampled(engine_for(model_folder()), Sampling(), [Asked([5, 6], 2, 4, 0)])
    expected = oracle.all_logprobs(oracle.load(model_folder()), sequences, masks)
    assert oracle.error(logprobs, torch.cat(expected)) < TOLERANCE
    assert caplog.text.count(cause) == 1


def test_without_fused_kernels_nothing_is_compiled(one_rank, model_folder, monkeypatch):
    loads = []
    monkeypatch.setattr(library, "load", lambda: loads.append(1))
    settings = config(model_folder("qwen3", head_dim=64), fused_kernels=False)
    Case.of(settings.model_name, *tiny.conversations()).check(one_rank.build(settings), settings)
    sampled(engine_for(settings.model_name, fused=False), Sampling(), [Asked([5, 6], 2, 4, 0)])
    assert not loads


@pytest.mark.usefixtures("unloaded")
def test_the_library_is_compiled_once_into_a_cache_with_any_name(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a b; 'é'"))
    library.load()
    (built,) = (tmp_path / "a b; 'é'" / "nemo_rl" / "kernels").iterdir()
    before = built.stat()
    library.load.cache_clear()
    library.load()
    assert (built.stat().st_ino, built.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


@pytest.mark.usefixtures("unloaded")
def test_the_library_loads_without_a_cache(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert products.fault() is None
