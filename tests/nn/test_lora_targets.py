import peft
import pytest
import torch
from transformers import AutoConfig

from nemo_rl.client.model_info import ModelInfo
from nemo_rl.errors import UserError
from nemo_rl.nn import lora, pretrained
from nemo_rl.nn.config import LoRAConfig
from nemo_rl.nn.sampling import Sampling
from tests.checkpoint.test_export import LORA, error, export
from tests.policy.test_lora import moved
from tests.support import local, oracle, tiny
from tests.support.ranks import master_weights, take_gradients
from tests.support.training import TEMPERATURE, TOLERANCE, config, given_loss


@pytest.mark.parametrize("architecture", ["nemotron_h", "jamba", "bamba", "qwen3_next"])
def test_every_default_adapter_of_a_hybrid_has_the_oracles_gradient_and_none_is_zero(
    one_rank, model_folder, architecture
):
    workers, policy, case = moved(one_rank, folder := model_folder(architecture))
    weights = workers.apply(master_weights)[0]
    layers = [name.removesuffix(lora.FACTORS[0]) for name in weights if name.endswith(lora.FACTORS[0])]
    model = oracle.add_lora(oracle.load(folder), {n: [weights[n + end] for end in lora.FACTORS] for n in layers}, 2)
    logprobs = torch.cat(oracle.all_logprobs(model, *tiny.conversations(), temperature=TEMPERATURE))
    gradients = oracle.gradients(model, logprobs.mean())
    ends = dict(zip(lora.FACTORS, (".down", ".up"), strict=True))
    expected = {layer + ours: gradients[layer + theirs] for layer in layers for ours, theirs in ends.items()}

    policy.forward_backward(case.batch.with_targets(given=torch.ones(len(logprobs))), Sampling(TEMPERATURE), given_loss)
    found = workers.apply(take_gradients)[0]
    assert oracle.gradient_error({name: found[name] for name in expected}, expected) < TOLERANCE
    assert all(gradient.any() for gradient in expected.values())


def test_nemotron_hs_adapter_loads_in_peft(model_folder, tmp_path):
    folder, settings = model_folder("nemotron_h"), ["sft={max_num_steps:1,val_period:0}", LORA]
    settings += ["policy.optimizer.kwargs.lr=1e-2", "policy.train_global_batch_size=4"]
    workers = local.run("sft", [f"policy.model_name={folder}", f"logger.log_dir={tmp_path / 'run'}", *settings])
    model = peft.PeftModel.from_pretrained(oracle.load(folder), export(tmp_path, "--adapter"))
    assert error(model, workers, folder) < TOLERANCE < 1e-3 < error(oracle.load(folder), workers, folder)


@pytest.mark.parametrize("family", ["mamba", "mamba2", "falcon_mamba", "falcon_h1", "zamba2", "longcat_flash"])
def test_peft_takes_the_default_targets_of_other_families_with_mixers_or_linear_routers(family):
    layers = {"longcat_flash": {"num_layers": 1}, "zamba2": {}}.get(family, {"num_hidden_layers": 1})
    model = pretrained.meta_model(AutoConfig.for_model(family, **layers))
    with torch.device("meta"):
        lora.with_adapter(model, LoRAConfig())
    adapted = {name.split(".")[-4] for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert adapted and not adapted & {"dt_proj", "classifier"}


@pytest.mark.parametrize(
    ("architecture", "target", "cause"), [("jamba", "dt_proj", "reads its weight"), ("nemotron_h", "out_proj", "peft")]
)
def test_a_given_target_that_cannot_be_adapted_is_reported_and_refused_if_alone(
    model_folder, architecture, target, cause
):
    model, told = pretrained.meta_model(pretrained.load_config(model_folder(architecture))), []
    with pytest.raises(UserError, match=f"{target}, which gets no adapter.*{cause}.*Choose from .*q_proj"):
        lora.target_layers(model, LoRAConfig(target_modules=[target]))
    (layer,) = lora.target_layers(model, LoRAConfig(target_modules=[target, "q_proj"]), told.append)
    assert layer.endswith("q_proj") and len(told) == 1 and cause in told[0]


@pytest.mark.parametrize("target", ["experts", "mlp.experts", "gate_up_proj", "gate_proj", "up_proj", "down_proj"])
def test_a_target_that_names_stacked_experts_points_to_their_key(model_folder, target):
    model = pretrained.meta_model(pretrained.load_config(model_folder("qwen3_moe")))
    with pytest.raises(UserError, match=f"has {target}, .* set value.lora.adapt_experts=true"):
        lora.target_layers(model, LoRAConfig(target_modules=["q_proj", target]), section="value")


def test_adapting_the_experts_of_a_dense_model_or_adapting_nothing_is_refused_at_the_start(model_folder):
    with pytest.raises(UserError, match=r"no experts .* Set policy.lora.adapt_experts=false"):
        ModelInfo.open(config(model_folder(), lora={"enabled": True, "adapt_experts": True}))
    with pytest.raises(ValueError, match="nothing to adapt"):
        LoRAConfig(target_modules=[])


@pytest.mark.parametrize(("method", "deviation"), [("uniform", (3 * 448) ** -0.5), ("xavier", (2 / 512) ** 0.5)])
def test_each_expert_starts_as_a_linear_layer_does_but_with_other_values(method, deviation):
    down = lora.initial_factor(lora.DOWN_SUFFIX, torch.Size((3, 64, 448)), LoRAConfig(lora_A_init=method), 0)
    assert down.std((1, 2)).tolist() == pytest.approx([deviation] * 3, rel=0.02)
    assert not torch.equal(down[0], down[1])
