import pytest
import torch
from transformers.models.llama import modeling_llama

from nemo_rl.errors import UserError
from tests.support import tiny
from tests.support.training import Case, config, packed


@pytest.mark.parametrize(
    ("architecture", "reason"),
    [
        ("recurrent_gemma", "no packed form"),
        ("bloom", "cannot be packed"),
        ("roberta", "its own head"),
    ],
)
def test_a_model_that_cannot_be_packed_says_why_and_trains_exactly(ranks, model_folder, architecture, reason):
    settings = config(model_folder(architecture), **packed(48))
    workers = ranks.build(settings)
    assert all(reason in capabilities.fallback for capabilities in workers.call("capabilities"))
    plan = Case.of(settings.model_name, *tiny.conversations()).check(workers, settings)
    assert all(not mb.packed and mb.shape[0] * mb.shape[1] <= 48 for mb in plan.microbatches)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt2", "qwen3_moe", "deepseek_v3"])
def test_an_ordinary_model_passes(one_rank, model_folder, architecture, precision):
    (capabilities,) = one_rank.build(config(model_folder(architecture), precision=precision)).call("capabilities")
    assert (capabilities.can_pack, capabilities.fallback) == (True, None)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("share", [0.1, 1e-9])
def test_a_leak_between_sequences_is_found_however_faint(one_rank, model_folder, monkeypatch, precision, share):
    forward = modeling_llama.LlamaMLP.forward
    monkeypatch.setattr(
        modeling_llama.LlamaMLP, "forward", lambda mlp, states: forward(mlp, states + share * states.cumsum(1))
    )
    (capabilities,) = one_rank.build(config(model_folder(), precision=precision)).call("capabilities")
    assert not capabilities.can_pack
    assert "no packed form" in capabilities.fallback


def test_rows_that_are_taken_for_positions_are_found_by_measurement(one_rank, model_folder, monkeypatch):
    forward = modeling_llama.LlamaMLP.forward

    def by_row(mlp, states):
        return forward(mlp, states + 0.01 * torch.arange(states.shape[1])[:, None])

    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", by_row)
    assert "logprobs differ" in one_rank.build(config(model_folder())).call("capabilities")[0].fallback


def test_an_unknown_change_to_the_logits_keeps_the_models_own_head(one_rank, model_folder, monkeypatch):
    forward = modeling_llama.LlamaForCausalLM.forward

    def scaled(self, *args, **kwargs):
        output = forward(self, *args, **kwargs)
        output.logits = output.logits * 1.01
        return output

    monkeypatch.setattr(modeling_llama.LlamaForCausalLM, "forward", scaled)
    settings = config(model_folder())
    workers = one_rank.build(settings)
    assert "its own head" in workers.call("capabilities")[0].fallback
    # One per cent is less than bfloat16's rounding.
    rounded = one_rank.build(config(model_folder(), precision="bfloat16"))
    assert "its own head" in rounded.call("capabilities")[0].fallback
    Case.of(settings.model_name, *tiny.conversations()).check(workers, settings)


def test_a_learned_logit_scale_of_one_keeps_the_models_own_head(one_rank, model_folder, monkeypatch):
    build = modeling_llama.LlamaForCausalLM.__init__

    def with_scale(self, config):
        build(self, config)
        self.scale = torch.nn.Parameter(torch.ones(1))
        self.lm_head.register_forward_hook(lambda _, __, logits: logits * self.scale)

    monkeypatch.setattr(modeling_llama.LlamaForCausalLM, "__init__", with_scale)
    workers = one_rank.build(config(model_folder(seed=1234)))
    assert "its head has the parameter scale" in workers.call("capabilities")[0].fallback


def test_a_model_that_looks_ahead_is_refused(one_rank, model_folder):
    with pytest.raises(UserError, match="cannot be trained exactly"):
        one_rank.build(config(model_folder("roberta", is_decoder=False)))


def test_the_check_leaves_no_gradient_behind(one_rank, model_folder):
    worker = one_rank.build(config(model_folder())).worker
    assert all(parameter.grad is None for parameter in worker.packed_model.parameters())
    assert torch.is_grad_enabled()
