"""Training on images with the DTensor worker, against plain transformers."""

import pickle
from collections import Counter
from functools import cache

import pytest
import torch

from nemo_rl.errors import UserError
from nemo_rl.nn.sampling import Sampling
from nemo_rl.nn.vision_tower import VisionTower
from nemo_rl.packing import prefixes
from nemo_rl.policy import vision as worker_vision
from nemo_rl.policy.driver import Policy
from nemo_rl.policy.dtensor import operators
from tests.support import layouts, oracle, training, vision
from tests.support.image_training import ImageCase, batch_of, conversations, negative_logprobs
from tests.support.ranks import master_weights, save, take_gradients
from tests.support.training import config, packed
from tests.support.vision import picture, user

case_of = cache(ImageCase.of)
TOWERS = pytest.mark.parametrize("trained", [False, True], ids=["frozen", "trained"])


@pytest.fixture
def encodings(monkeypatch):
    """How often each image has gone through a tower in this process."""
    counts = Counter()
    encode = VisionTower.encode

    def counting(tower, image):
        counts[image.digest] += 1
        return encode(tower, image)

    monkeypatch.setattr(VisionTower, "encode", counting)
    return counts


@TOWERS
@pytest.mark.parametrize("family", vision.FAMILIES)
def test_packed_images_give_the_plain_gradient(vision_folder, one_rank, family, trained):
    folder = vision_folder(family)
    settings = config(folder, train_vision_tower=trained, **packed(160))
    _, plan = case_of(folder).check(one_rank.build(settings), settings)
    assert all(microbatch.packed for microbatch in plan.microbatches)
    assert plan.computed_tokens < 0.75 * len(batch_of(settings, conversations()).tokens)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl", "qwen3_5"])
def test_padded_images_give_the_plain_gradient(vision_folder, one_rank, family):
    folder = vision_folder(family)
    settings = config(folder, train_vision_tower=family != "qwen3_5", **training.PADDED)
    case_of(folder).check(one_rank.build(settings), settings)


@pytest.mark.slow
@TOWERS
@pytest.mark.parametrize("layout", ["dtensor dp3", "dtensor cp3"])
@pytest.mark.parametrize("family", vision.FAMILIES)
def test_three_ranks_give_the_plain_gradient(vision_folder, processes, family, layout, trained):
    ranks, keys = layouts.parse(layout, per_rank=96 if "dp" in layout else 48)
    settings = config(vision_folder(family), train_vision_tower=trained, **keys)
    case_of(settings.model_name).check(processes(ranks).build(settings), settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3_vl", "dtensor tp2"),
        ("gemma3", "dtensor tp2 sp recompute"),
        ("llava", "dtensor dp2 offload"),
        ("gemma3", "dtensor cp2 dynamic"),
    ],
)
def test_a_trained_tower_in_other_layouts(vision_folder, two_ranks, family, layout):
    settings = config(vision_folder(family), train_vision_tower=True, **layouts.parse(layout, per_rank=40)[1])
    settings = settings.with_budget(True, 80)
    case_of(settings.model_name).check(two_ranks.build(settings), settings)


@pytest.mark.slow
@TOWERS
def test_ranks_without_images_stay_in_step(vision_folder, processes, trained):
    pairs = [([user(picture(0), "what")], [5, 6]), ([user("one text")], [7]), ([user("another")], [8, 9])]
    settings = config(vision_folder("qwen3_vl"), train_vision_tower=trained)
    _, plan = ImageCase.of(settings.model_name, pairs).check(processes(3).build(settings), settings)
    assert sorted(microbatch.sequences for microbatch in plan.microbatches) == [[0], [1], [2]]


def test_the_gradient_is_wrong_unless_the_image_is_part_of_a_tokens_identity(vision_folder, one_rank, monkeypatch):
    settings = config(vision_folder("llava"))
    monkeypatch.setattr(prefixes, "_token_identities", lambda batch: batch.tokens.numpy())
    logprobs = Policy(one_rank.build(settings), settings).logprobs(batch_of(settings, conversations()), Sampling())
    assert oracle.error(logprobs, case_of(settings.model_name).logprobs) > 100 * training.TOLERANCE


@TOWERS
def test_each_image_is_encoded_once(vision_folder, one_rank, encodings, trained):
    settings = config(vision_folder("llava"), train_vision_tower=trained, **packed(32))
    policy = Policy(one_rank.build(settings), settings)
    batch = batch_of(settings, conversations())
    policy.check_images()
    encodings.clear()
    for _ in range(2):
        assert len(policy.forward_backward(batch, Sampling(), negative_logprobs).plan.microbatches) > 3
        policy.step()
    assert list(encodings.values()) == 3 * [2 if trained else 1]
    if not trained:
        policy.logprobs(batch, Sampling(), reference=True)
        assert list(encodings.values()) == 3 * [1]


def test_a_tower_whose_activations_do_not_fit_computes_them_again(vision_folder, one_rank, encodings, monkeypatch):
    monkeypatch.setattr(worker_vision, "ACTIVATION_SHARE", 1e-9)
    settings = config(vision_folder("qwen3_vl"), train_vision_tower=True)
    workers = one_rank.build(settings)
    policy = Policy(workers, settings)
    policy.check_images()
    encodings.clear()
    policy.forward_backward(batch_of(settings, conversations()), Sampling(), negative_logprobs)
    assert sorted(encodings.values()) == [1, 2, 2]
    gradients = workers.apply(take_gradients)[0]
    assert oracle.gradient_error(gradients, case_of(settings.model_name).gradients) < training.TOLERANCE


@pytest.mark.parametrize("family", ["idefics3", "qwen3_5"])
def test_features_follow_a_trained_tower_and_the_reference_keeps_the_starting_one(
    vision_folder, ranks, family, tmp_path
):
    folder = vision_folder(family)
    settings = config(folder, train_vision_tower=True, optimizer={"kwargs": {"lr": 0.01}})
    workers = ranks.build(settings)
    policy = Policy(workers, settings)
    batch = batch_of(settings, conversations())
    starting = case_of(folder).logprobs
    save(policy, tmp_path / "start")
    assert oracle.error(policy.logprobs(batch, Sampling(), reference=True), starting) < training.TOLERANCE
    policy.forward_backward(batch, Sampling(), negative_logprobs)
    policy.step()

    plain = vision.Oracle(folder)
    plain.model.load_state_dict(workers.apply(master_weights)[0], strict=False)
    expected = torch.cat([plain.logprobs(*pair) for pair in conversations()])
    assert oracle.error(policy.logprobs(batch, Sampling()), expected) < training.TOLERANCE
    assert oracle.error(policy.logprobs(batch, Sampling(), reference=True), starting) < training.TOLERANCE
    policy.load(tmp_path / "start", 0, 0)
    assert oracle.error(policy.logprobs(batch, Sampling()), starting) < training.TOLERANCE


def test_bfloat16_is_about_as_close_as_plain_transformers(vision_folder, one_rank):
    folder = vision_folder("qwen3_vl")
    settings = config(folder, precision="bfloat16", train_vision_tower=True)
    workers = one_rank.build(settings)
    Policy(workers, settings).forward_backward(batch_of(settings, conversations()), Sampling(), negative_logprobs)
    rounded = vision.Oracle(folder)
    rounded.model.bfloat16()
    loss = -torch.cat([rounded.logprobs(*pair) for pair in conversations()]).mean()
    exact = case_of(folder).gradients
    ours, theirs, true = (
        torch.cat([gradients[name].flatten().float() for name in exact])
        for gradients in (workers.apply(take_gradients)[0], oracle.gradients(rounded.model, loss), exact)
    )
    assert oracle.error(ours, true) < 3 * oracle.error(theirs, true) < 0.5


def test_a_model_whose_images_cannot_be_packed_falls_back_to_padding(vision_folder, one_rank, monkeypatch, capsys):
    monkeypatch.setattr(operators.Pack, "image_blocks", lambda pack, window: [])
    settings = config(vision_folder("gemma3"))
    _, plan = case_of(settings.model_name).check(one_rank.build(settings), settings)
    assert not any(microbatch.packed for microbatch in plan.microbatches)
    assert "cannot be packed with images: its logprobs differ" in capsys.readouterr().out


def test_a_model_that_reads_images_in_an_unknown_way_is_refused(vision_folder, one_rank, monkeypatch):
    monkeypatch.setattr(VisionTower, "has_3d_positions", False)
    settings = config(vision_folder("qwen3_5"))
    policy = Policy(one_rank.build(settings), settings)
    with pytest.raises(UserError, match="cannot be trained on images exactly"):
        policy.logprobs(batch_of(settings, conversations()), Sampling())


@pytest.mark.parametrize("keys", [{"lora": {"enabled": True}}, {"megatron_cfg": {"enabled": True}}])
def test_a_trained_tower_is_refused_where_it_cannot_be_kept(keys):
    with pytest.raises(ValueError, match=r"turn off policy\.train_vision_tower"):
        config("any", train_vision_tower=True, **keys)


def test_an_adapter_may_name_its_layers_as_the_class_without_towers_does(vision_folder, one_rank):
    lora = {"enabled": True, "target_modules": ["model.layers.0.mlp.up_proj"]}
    settings = config(vision_folder("qwen3_5"), lora=lora)
    logprobs = Policy(one_rank.build(settings), settings).logprobs(batch_of(settings, conversations()), Sampling())
    assert oracle.error(logprobs, case_of(settings.model_name).logprobs) < training.TOLERANCE


def test_an_images_file_is_sent_once_in_a_pass(vision_folder, one_rank, monkeypatch):
    settings = config(vision_folder("llava"), **packed(32))
    workers = one_rank.build(settings)
    batch = batch_of(settings, conversations())
    sent = []
    scatter = workers.scatter
    monkeypatch.setattr(workers, "scatter", lambda *call: sent.append(pickle.dumps(call)) or scatter(*call))
    Policy(workers, settings).logprobs(batch, Sampling())
    assert [b"".join(sent).count(image.image.data) for image in batch.distinct_images] == [1, 1, 1]


def test_a_tower_that_runs_out_of_memory_leaves_the_token_budget_alone(vision_folder, one_rank, monkeypatch):
    def fail(tower, image):
        raise torch.OutOfMemoryError("CUDA out of memory")

    settings = config(vision_folder("llava"))
    policy = Policy(one_rank.build(settings), settings)
    batch = batch_of(settings, conversations())
    policy.check_images()
    with monkeypatch.context() as patch, pytest.raises(UserError, match="vision tower ran out of memory"):
        patch.setattr(VisionTower, "encode", fail)
        policy.forward_backward(batch, Sampling(), negative_logprobs)
    assert len(policy.forward_backward(batch, Sampling(), negative_logprobs).plan.microbatches) == 1
