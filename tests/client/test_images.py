"""Images through the library: prompts, sampling with the transformers engine, and training on the samples."""

import pickle

import pytest
import torch

import nemo_rl
from nemo_rl.nn.vision_tower import VisionTower
from tests.support import oracle, vision
from tests.support.image_training import conversations, negative_logprobs
from tests.support.vision import picture, png, user

MESSAGES = [messages for index, (messages, _) in enumerate(conversations()) if index in (0, 3, 5, 7, 8, 9)]


def largest_ratio(logprobs, batch):
    return (logprobs - batch.per_target["generation_logprobs"]).abs().max().exp().item()


@pytest.mark.parametrize("family", [*vision.FAMILIES, "llava without fused kernels"])
def test_samples_have_the_logprobs_of_plain_transformers_and_of_the_trainer(connect, vision_folder, family):
    folder = vision_folder(family.split()[0])
    policy = connect(folder=folder, budget=None, fused_kernels=family in vision.FAMILIES).policy
    plain = vision.Oracle(folder)
    prompts = [policy.prompt(messages) for messages in MESSAGES]
    assert [list(prompt) for prompt in prompts] == [plain.inputs(m)["input_ids"][0].tolist() for m in MESSAGES]

    groups = policy.sample(prompts, n=2, max_new_tokens=5, seed=0)
    batch = nemo_rl.Batch.from_completions(prompts, groups)
    banned = policy.placeholder_ids
    expected = [plain.logprobs(m, c.tokens, banned) for m, group in zip(MESSAGES, groups, strict=True) for c in group]
    assert oracle.error(batch.per_target["generation_logprobs"], torch.cat(expected)) < 1e-5
    assert largest_ratio(policy.forward(batch)["logprobs"], batch) < 1.001


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("idefics3", {"train_vision_tower": True}),
        ("qwen3_5", {"train_vision_tower": True}),
        ("idefics3", {"lora": {"enabled": True}}),
        ("qwen3_vl", {"lora": {"enabled": True}}),
    ],
)
def test_the_engine_follows_updates(connect, vision_folder, family, keys):
    policy = connect(folder=vision_folder(family), budget=None, **keys).policy
    prompts = [policy.prompt(messages) for messages in MESSAGES[:3]]
    for _ in range(3):
        batch = nemo_rl.Batch.from_completions(prompts, policy.sample(prompts, n=2, max_new_tokens=3))
        assert largest_ratio(policy.forward_backward(batch, negative_logprobs).outputs["logprobs"], batch) < 1.001
        policy.optim_step()
    assert largest_ratio(policy.forward(batch)["logprobs"], batch) > 1.01


@pytest.mark.parametrize(
    ("family", "layout", "keys"),
    [
        ("idefics3", "local megatron", {}),
        pytest.param("qwen3_5", "local megatron", {}, marks=pytest.mark.slow),
        pytest.param("qwen3_vl", "megatron pp2", {"lora": {"enabled": True}}, marks=pytest.mark.slow),
    ],
)
def test_the_engine_follows_the_megatron_worker(connect, vision_folder, family, layout, keys):
    policy = connect(layout, folder=vision_folder(family), budget=None, **keys).policy
    prompts = [policy.prompt(messages) for messages in MESSAGES[1:]]
    for _ in range(2):
        batch = nemo_rl.Batch.from_completions(prompts, policy.sample(prompts, n=2, max_new_tokens=3))
        assert largest_ratio(policy.forward_backward(batch, negative_logprobs).outputs["logprobs"], batch) < 1.001
        policy.optim_step()
    assert largest_ratio(policy.forward(batch)["logprobs"], batch) > 1.01


def test_a_frozen_tower_encodes_an_image_once_for_sampling_and_training(connect, vision_folder, monkeypatch):
    policy = connect(folder=vision_folder("llava"), budget=None).policy

    def step(*seeds):
        prompts = [policy.prompt("what", picture(seed)) for seed in seeds]
        batch = nemo_rl.Batch.from_completions(prompts, policy.sample(prompts, n=4, max_new_tokens=3))
        policy.forward(batch, reference=True)
        policy.forward_backward(batch, negative_logprobs)
        policy.optim_step()

    step(0)  # and the self-checks
    encoded = []
    encode = VisionTower.encode
    monkeypatch.setattr(VisionTower, "encode", lambda tower, image: encoded.append(image) or encode(tower, image))
    step(1, 2)
    step(0, 1, 2)
    assert len(encoded) == 2


@pytest.mark.parametrize("family", ["gemma3", "idefics3"])
def test_no_placeholder_is_sampled(connect, vision_folder, family):
    policy = connect(folder=vision_folder(family), budget=None).policy
    prompts = [policy.prompt("what", picture(0))]
    hot = {"temperature": 50, "top_k": 63}
    batch = nemo_rl.Batch.from_completions(prompts, policy.sample(prompts, n=64, max_new_tokens=30, **hot))
    never_sampled = set(range(policy.vocab_size)) - set(batch.tokens[batch.mask].tolist())
    assert never_sampled == set(policy.placeholder_ids)
    assert largest_ratio(policy.forward(batch, sampling=nemo_rl.Sampling(**hot))["logprobs"], batch) < 1.001
    result = policy.forward_backward(batch, lambda _, part: part.per_target["entropy"], outputs=["entropy"])
    assert 0 < result.loss < 4.2 and 0 < policy.optim_step().grad_norm < 100


def test_the_ways_to_give_an_image_make_one_prompt(connect, vision_folder, tmp_path):
    policy = connect(folder=vision_folder("qwen3_vl"), budget=None).policy
    (tmp_path / "a.png").write_bytes(png(0))
    part = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "what"}]}]
    prompt = policy.prompt("what", png(0))
    assert prompt == policy.prompt("<image>what", [tmp_path / "a.png"]) == policy.prompt(part, png(0))
    assert prompt == pickle.loads(pickle.dumps(prompt)) == prompt.copy()
    assert list(prompt) == list(policy.prompt([user(picture(1), "what")])) and prompt != policy.prompt("what", png(1))
    assert ([5] + prompt + [6]).images == prompt.images  # noqa: RUF005


def test_prompts_and_images_that_do_not_fit_are_refused(connect, vision_folder):
    session = connect(folder=vision_folder("idefics3"), budget=None)
    policy = session.policy
    prompt = policy.prompt("what", picture(0))
    mask = [0] * len(prompt) + [1]
    with pytest.raises(nemo_rl.UserError, match="placeholder tokens, but no image"):
        policy.sample([list(prompt)])
    with pytest.raises(nemo_rl.UserError, match="placeholder tokens, but no image"):
        policy.forward(nemo_rl.Batch.from_sequences([[*prompt, 5]], [mask]))
    with pytest.raises(nemo_rl.UserError, match=r"Sequence 1 has the placeholder token 50 20 times.*take 0"):
        nemo_rl.Batch.from_sequences([prompt + [5], [*prompt, 5]], [mask, mask])  # noqa: RUF005
    with pytest.raises(nemo_rl.UserError, match="cannot be targets"):
        nemo_rl.Batch.from_sequences([prompt], [[1] * len(prompt)])
    with pytest.raises(nemo_rl.UserError, match="2 images, but marks 1"):
        policy.prompt("<image>", [picture(0), picture(1)])
    unsplit = {"model_name": vision_folder("idefics3"), "processor_kwargs": {"do_image_splitting": False}}
    with pytest.raises(nemo_rl.UserError, match="processor turns into other tokens"):
        session.add_model("other", unsplit).sample([prompt])


def test_a_text_model_refuses_images(connect):
    with pytest.raises(nemo_rl.UserError, match="reads only text"):
        connect().policy.prompt("what", picture(0))
    with pytest.raises(nemo_rl.UserError, match=r"policy\.train_vision_tower would be ignored"):
        connect(train_vision_tower=True)
