"""Every family of the Megatron worker, on its tiny model in tests/support/tiny.py. A new family needs no edit here."""

import pytest
import torch

from nemo_rl.cli import main
from nemo_rl.errors import UserError
from nemo_rl.nn import pretrained
from nemo_rl.nn.experts import expert_layers
from nemo_rl.nn.sampling import Sampling
from nemo_rl.policy.backends import check_backend
from nemo_rl.policy.driver import Policy
from nemo_rl.policy.megatron.families import families
from tests.support import local, merged_oracle, oracle, quantised, tiny
from tests.support.layouts import as_overrides, parse
from tests.support.ranks import master_weights, streamed_weights, take_gradients
from tests.support.training import TEMPERATURE, TOLERANCE, Case, check_bfloat16, config, given_loss

# These exist only inside a multimodal model. test_megatron_images.py has them.
WITH_IMAGES = {"qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text", "qwen3_vl_moe_text"}
FAMILIES = [model_type for model_type in families() if model_type not in WITH_IMAGES]
DISTINCT_TOKENS = 51  # of `tiny.nested()`

YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4, "original_max_position_embeddings": 64}
GROUPS = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
OTHER_CONFIGS = {
    "biases everywhere": ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
    "some dense layers": ("qwen3_moe", {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}),
    "moonlight": (
        "deepseek_v3",
        {"q_lora_rank": None, "rms_norm_eps": 1e-2, "n_shared_experts": 2, "v_head_dim": 12}
        | {"num_hidden_layers": 4, "first_k_dense_replace": 2, "tie_word_embeddings": False},
    ),
    "deepseek with yarn and groups": (
        "deepseek_v3",
        GROUPS
        | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}}
        | {"attention_bias": True, "rope_interleave": False, "norm_topk_prob": False},
    ),
    "glm with groups": (
        "glm4_moe",
        GROUPS | {"attention_bias": False, "use_qk_norm": False, "first_k_dense_replace": 0, "rope_parameters": YARN},
    ),
    "gpt-oss that clamps": ("gpt_oss", {"swiglu_limit": 0.5, "swiglu_alpha": 1.2, "intermediate_size": 20}),
    "mixtral with a window": ("mixtral", {"sliding_window": 4, "head_dim": 16, "tie_word_embeddings": True}),
    "nemotron with latent experts": (
        "nemotron_h",
        GROUPS
        | {"layers_block_type": ["moe", "mamba", "mamba", "moe", "mlp"], "moe_latent_size": 16, "mlp_bias": True}
        | {"use_bias": True, "use_conv_bias": False, "time_step_limit": [0.01, 0.03], "mamba_hidden_act": "gelu"},
    ),
    "nemotron without experts": ("nemotron_h", {"layers_block_type": ["mamba", "mlp", "attention"], "n_groups": 4}),
}


def has_experts(folder):
    return bool(expert_layers(pretrained.meta_model(pretrained.load_config(folder))))


@pytest.fixture
def start(processes, one_rank):
    """Builds the workers. A layout's axes for experts are left out for a model that has none."""

    def build(layout, folder, per_rank=30, **settings):
        if not has_experts(folder):
            layout = " ".join(word for word in layout.split() if not word.startswith(("ep", "etp")))
        size, settings = parse(layout, per_rank, **settings)
        settings = config(folder, **settings)
        check_backend(settings, pretrained.load_config(folder))
        return (processes(size) if size > 1 else one_rank).build(settings), settings

    return build


def with_pad_tokens():
    """Some families give the pad token's embedding no gradient, and some do."""
    sequences, masks = tiny.nested()
    sequences[-2][2] = 0
    return sequences, masks


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_shares_prefixes_matches_the_oracle_and_streams_its_tensors(start, model_folder, family):
    folder = model_folder(family)
    workers, settings = start("megatron", folder, per_rank=500)
    assert Case.of(folder, *with_pad_tokens()).check(workers, settings).computed_tokens == DISTINCT_TOKENS
    expected = pretrained.named_weights(oracle.load(folder))
    torch.testing.assert_close(workers.apply(streamed_weights)[0], expected, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["megatron pp2 ep2 cp2", "megatron tp2 sp recompute"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_the_oracle_on_every_axis(start, model_folder, family, layout):
    Case.of(model_folder(family), *with_pad_tokens()).check(*start(layout, model_folder(family)))


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_rank_with_only_a_filler_keeps_up_in_an_overlapped_reduction(start, model_folder, family):
    workers, settings = start("megatron dp2", model_folder(family))
    case = Case.of(model_folder(family), [tiny.tokens(9, 0)], [[1] * 9])
    for _ in range(2):  # the overlap begins with the second step
        case.check(workers, settings)


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHER_CONFIGS)
def test_other_configs_match_the_oracle(start, tmp_path, name):
    family, changes = OTHER_CONFIGS[name]
    folder = tiny.save_model(tmp_path, family, **changes)
    Case.of(folder, *with_pad_tokens()).check(*start("megatron tp2 sp etp1 ep2", folder))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("deepseek_v3", "tp2 sp pp2"),
        ("glm4_moe", "ep2 cp2"),
        ("gpt_oss", "tp2 sp ep2"),
        ("mixtral", "etp2"),
        ("nemotron_h", "tp2 sp recompute"),
        ("qwen3_5_moe_text", "tp2 sp etp1 ep2"),
    ],
)
def test_lora_on_all_layers_and_experts_matches_the_oracle(start, model_folder, family, layout):
    folder, (sequences, masks) = model_folder(family), tiny.nested()
    lora = {"enabled": True, "adapt_experts": True, "dim": 3, "alpha": 6}
    workers, settings = start(f"megatron {layout}", folder, lora=lora, optimizer={"name": "SGD", "kwargs": {"lr": 0.5}})
    policy, case = Policy(workers, settings), Case.of(folder, sequences, masks)
    case.train(policy)
    policy.step()
    assert oracle.error(policy.logprobs(case.batch, Sampling(TEMPERATURE), reference=True), case.logprobs) < TOLERANCE

    model = oracle.load(folder)
    factors = merged_oracle.merge(model, workers.apply(streamed_weights)[0], scale=2)
    assert {factor.ndim for factor in factors.values()} == {2, 3} and all(map(torch.any, factors.values()))
    expected = torch.cat(oracle.all_logprobs(model, sequences, masks, temperature=TEMPERATURE))
    expected.mean().backward()
    batch = case.batch.with_targets(given=torch.ones(len(expected)))
    done = policy.forward_backward(batch, Sampling(TEMPERATURE), given_loss)
    assert oracle.error(done.outputs["logprobs"], expected) < TOLERANCE
    gradients = workers.apply(take_gradients)[0]
    expected_gradients = {name: factor.grad for name, factor in factors.items()}
    assert oracle.gradient_error({name: gradients[name] for name in factors}, expected_gradients) < TOLERANCE


def sft(folder, run_folder, layout, steps, ranks, *more):
    overrides = [f"policy.model_name={folder}", f"logger.log_dir={run_folder}", f"sft.max_num_steps={steps}"]
    overrides += ["policy.optimizer.kwargs={lr:1e-2,eps:1e-3}", "policy.train_global_batch_size=4", "sft.val_period=0"]
    return local.run("sft", [*overrides, *as_overrides(parse(layout)[1]), *more], ranks)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes", "layout", "with_lora"),
    [
        ("deepseek_v3", {}, "pp2", False),
        ("glm4_moe", {"n_shared_experts": 0}, "ep2", False),  # which leaves tensors without values
        ("gpt_oss", {}, "tp2 sp", False),
        ("mixtral", {}, "ep2", True),
        ("nemotron_h", {}, "tp2 sp etp1 ep2", False),
        ("qwen3_5_moe_text", {}, "pp2", False),
    ],
)
def test_a_run_moves_between_the_workers_and_its_export_has_its_logits(
    two_ranks, model_folder, tmp_path, family, changes, layout, with_lora
):
    folder = model_folder(family, **changes)
    lora = ["policy.lora={enabled:true,adapt_experts:true}"] if with_lora else []
    unbroken = sft(folder, tmp_path / "unbroken", "dtensor", 4, None, *lora).apply(master_weights)[0]
    for steps, worker in enumerate(["dtensor", "megatron", "dtensor", "megatron"], 1):
        ranks, axes = (two_ranks, layout) if worker == "megatron" else (None, "")
        workers = sft(folder, tmp_path / "run", f"{worker} {axes}", steps, ranks, *lora)
    assert oracle.gradient_error(workers.apply(master_weights)[0], unbroken) < TOLERANCE

    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out"), "--dtype", "float32"]) == 0
    exported, untrained = (Case.of(name, *tiny.nested()) for name in (tmp_path / "out", folder))
    policy = Policy(workers, config(folder, **parse(f"megatron {layout}")[1]))
    logprobs = policy.logprobs(exported.batch, Sampling(TEMPERATURE))
    assert oracle.error(logprobs, exported.logprobs) < TOLERANCE < 1e-2 < oracle.error(logprobs, untrained.logprobs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "method", "changes"), [("deepseek_v3", "fp8", {}), ("gpt_oss", "mxfp4", {"intermediate_size": 64})]
)
def test_quantised_files_are_read_in_slices(start, model_folder, tmp_path, family, method, changes):
    folder, plain = quantised.save_pair(model_folder(family, **changes), tmp_path, method)
    Case.of(plain, *tiny.nested()).check(*start("megatron tp2 sp ep2", folder))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss", "nemotron_h"])
def test_bfloat16_is_as_close_as_the_plain_model(one_rank, model_folder, family):
    """Every expert is chosen, as rounding would flip choices."""
    folder = model_folder(family, initializer_range=0.05, num_experts_per_tok=4)
    check_bfloat16(one_rank, folder, "cpu", megatron_cfg={"enabled": True})


def test_in_bfloat16_the_bias_of_a_router_is_not_rounded(start, model_folder):
    folder, name = model_folder("deepseek_v3"), "model.layers.1.mlp.gate.e_score_correction_bias"
    workers, _ = start("megatron", folder, precision="bfloat16")
    torch.testing.assert_close(
        workers.apply(streamed_weights)[0][name], oracle.load(folder).get_buffer(name), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("family", "changes", "layout", "message"),
    [
        ("nemotron_h", {"n_groups": 1}, "tp2 sp", "1 groups of Mamba heads"),
        ("nemotron_h", {"layers_block_type": ["mamba", "mlp"]}, "ep2", "This model has no experts"),
        ("qwen3_5_moe_text", {"shared_expert_intermediate_size": 15}, "tp2 sp", "15 units of a shared expert"),
        ("gpt_oss", {"intermediate_size": 15}, "tp2 sp", "tensor_model_parallel_size=2 .* 15 units of an expert"),
        ("mixtral", {}, "etp5", "expert_tensor_parallel_size=5 .* 48 units of an expert"),
    ],
)
def test_a_layout_that_cannot_split_a_family_is_refused(tmp_path, family, changes, layout, message):
    folder = tiny.save_model(tmp_path, family, **changes)
    with pytest.raises(UserError, match=message):
        check_backend(config(folder, **parse(f"megatron {layout}")[1]), pretrained.load_config(folder))
