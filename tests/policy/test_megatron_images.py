"""Multimodal models and their images on the Megatron worker, against plain transformers."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from nemo_rl.compat.megatron_import import import_megatron
from nemo_rl.errors import UserError
from nemo_rl.nn import pretrained
from nemo_rl.nn.sampling import Sampling
from nemo_rl.nn.vision_tower import VisionTower
from nemo_rl.policy.backends import check_backend
from nemo_rl.policy.driver import Policy
from tests.checkpoint.test_export import export
from tests.policy.test_images import case_of
from tests.support import local, oracle, tiny, towers, training, vision
from tests.support.image_training import ImageCase, batch_of, conversations, negative_logprobs
from tests.support.layouts import parse
from tests.support.ranks import master_weights, save, streamed_weights
from tests.support.training import TOLERANCE, Case, config
from tests.support.vision import picture, user

slow = pytest.mark.slow


@pytest.fixture
def start(processes, one_rank):
    def build(layout, folder, per_rank=None, **settings):
        size, settings = parse(layout, per_rank, **settings)
        settings = config(folder, **settings)
        check_backend(settings, pretrained.load_config(folder))
        return (processes(size) if size > 1 else one_rank).build(settings), settings

    return build


@pytest.mark.parametrize("family", ["idefics3", "llava", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5"])
def test_packed_images_give_the_plain_gradient(start, vision_folder, family):
    _, plan = case_of(vision_folder(family)).check(*start("megatron", vision_folder(family), **training.packed(160)))
    assert any(any(microbatch.shared) for microbatch in plan.microbatches)


@slow
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("idefics3", "tp2"),
        ("llava", "dp3"),
        ("qwen2_5_vl", "cp2 dynamic"),
        ("qwen3_5_moe", "pp2 cp2 ep2"),
        ("qwen3_vl_moe", "ep2 tp2 sp"),
    ],
)
def test_images_in_parallel_layouts(start, vision_folder, family, layout):
    workers, settings = start(f"megatron {layout}", vision_folder(family), per_rank=40 if "cp" in layout else 96)
    case_of(settings.model_name).check(workers, settings)


@slow
def test_deepstack_features_reach_later_stages_of_a_model_larger_than_its_miniature(start, tmp_path, monkeypatch):
    text = towers.QWEN3_VL | {"num_hidden_layers": 4, "vocab_size": 1100}
    tower = towers.DEEPSTACK | {"depth": 3, "deepstack_visual_indexes": [0, 1, 2]}
    processor, settings = vision.BUILDERS["qwen3_vl"]()
    settings |= {"text_config": text, "vision_config": tower, "tie_word_embeddings": True}
    monkeypatch.setitem(vision.BUILDERS, "qwen3_vl", lambda: (processor, settings))
    folder = vision.save_model(tmp_path, "qwen3_vl")
    ImageCase.of(folder).check(*start("megatron tp2 sp pp2 recompute", folder, per_rank=96))


def test_the_self_check_takes_token_ids_beyond_the_miniatures_vocabulary(start, vision_folder, monkeypatch):
    import_megatron()
    monkeypatch.setattr("nemo_rl.policy.megatron.miniature.MAX_VOCABULARY", 16)
    workers, settings = start("megatron", vision_folder("qwen3_vl"), **training.PADDED)
    case_of(settings.model_name).check(workers, settings)


@slow
def test_ranks_without_images_stay_in_step(start, vision_folder):
    pairs = [([user(picture(0), "what")], [5, 6]), ([user("one text")], [7]), ([user("another")], [8, 9])]
    folder = vision_folder("qwen3_vl")
    _, plan = ImageCase.of(folder, pairs).check(*start("megatron dp3", folder))
    assert sorted(microbatch.sequences for microbatch in plan.microbatches) == [[0], [1], [2]]


def test_text_in_a_wrapper_that_has_no_code_here(start, tmp_path, monkeypatch):
    folder = towers.save_model(tmp_path, "mistral3")
    monkeypatch.setattr(oracle, "load", lambda folder, *_: towers.load(folder))
    case = Case.of(folder, *tiny.nested())
    case.gradients = {
        name: value for name, value in case.gradients.items() if "language_model" in name or "lm_head" in name
    }
    case.check(*start("megatron", folder), with_reference=True)


@slow
def test_an_adapter_trains_as_on_the_dtensor_worker_and_the_reference_stays(start, vision_folder):
    folder = vision_folder("qwen3_vl")
    keys = {"lora": {"enabled": True}, "optimizer": {"name": "SGD", "kwargs": {"lr": 0.5}}}
    found = []
    for layout in ("dtensor", "megatron tp2 sp recompute"):
        workers, settings = start(layout, folder, **keys)
        policy = Policy(workers, settings)
        batch = batch_of(settings, conversations())
        for _ in range(2):
            policy.forward_backward(batch, Sampling(), negative_logprobs)
            policy.step()
        assert oracle.error(policy.logprobs(batch, Sampling(), reference=True), case_of(folder).logprobs) < TOLERANCE
        found.append(policy.logprobs(batch, Sampling()))
    assert oracle.error(*found) < TOLERANCE < 1e-2 < oracle.error(found[0], case_of(folder).logprobs)


@slow
def test_checkpoints_and_refits_carry_a_tower_that_the_dtensor_worker_has_trained(start, vision_folder, tmp_path):
    folder = vision_folder("idefics3")
    workers, settings = start("dtensor", folder, train_vision_tower=True, optimizer={"kwargs": {"lr": 0.01}})
    batch = batch_of(settings, conversations())
    policy = Policy(workers, settings)
    policy.forward_backward(batch, Sampling(), negative_logprobs)
    policy.step()
    save(policy, tmp_path / "0")
    weights = workers.apply(master_weights)[0]
    logprobs = policy.logprobs(batch, Sampling())

    for step, layout in enumerate(["megatron pp2", "dtensor"]):
        workers, settings = start(layout, folder)
        policy = Policy(workers, settings)
        policy.check_images()  # so that the load has a tower to replace
        policy.load(tmp_path / str(step), 1, 0)
        torch.testing.assert_close(workers.apply(streamed_weights)[0], weights, rtol=0, atol=0)
        assert oracle.error(policy.logprobs(batch, Sampling()), logprobs) < TOLERANCE
        assert oracle.error(policy.logprobs(batch, Sampling(), reference=True), case_of(folder).logprobs) < TOLERANCE
        save(policy, tmp_path / str(step + 1))


@slow
@pytest.mark.parametrize("adapter", [False, True], ids=["full", "lora"])
def test_the_export_is_the_whole_model(vision_folder, tmp_path, adapter):
    folder = vision_folder("llava")
    keys = ["sft={max_num_steps:1,val_period:0}", "policy.train_global_batch_size=4", "policy.optimizer.kwargs.lr=1e-2"]
    keys += [f"policy.model_name={folder}", f"policy.lora.enabled={adapter}", f"logger.log_dir={tmp_path / 'run'}"]
    exports = []
    for is_megatron in (False, True):
        local.run("sft", [*keys, f"policy.megatron_cfg.enabled={is_megatron}", "policy.optimizer.kwargs.eps=1e-3"])
        exports.append(load_file(export(tmp_path) / "model.safetensors"))
        shutil.rmtree(tmp_path / "run")
        shutil.rmtree(tmp_path / "out")
    torch.testing.assert_close(*exports)
    original = load_file(f"{folder}/model.safetensors")
    changed = {name for name, tensor in original.items() if not torch.equal(tensor, exports[1][name])}
    assert changed and all("language_model" in name for name in changed)


@pytest.mark.parametrize("fault", ["positions", "deepstack"])
def test_a_model_that_reads_images_in_another_way_is_refused(start, vision_folder, monkeypatch, fault):
    workers, settings = start("megatron", vision_folder("qwen3_vl"))
    if fault == "positions":
        monkeypatch.setattr(VisionTower, "has_3d_positions", False)
    else:
        monkeypatch.setattr("nemo_rl.policy.megatron.images.PlacedFeatures.add_after_layer", lambda *args: args[2])
    with pytest.raises(UserError, match=r"logprobs with images differ.* Set policy\.megatron_cfg\.enabled=false"):
        Policy(workers, settings).logprobs(batch_of(settings, conversations()), Sampling())


def test_a_wrapper_around_another_language_model_is_refused():
    with pytest.raises(UserError, match="its language model is a gemma3_text model"):
        check_backend(config("any", megatron_cfg={"enabled": True}), AutoConfig.for_model("gemma3"))
