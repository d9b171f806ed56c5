"""Real vLLM on prompts with images. The private functions run in vLLM's process."""

import json
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from nemo_rl.client.model_info import ModelInfo
from nemo_rl.client.prompts import make_prompt
from nemo_rl.compat.patching import replaced
from nemo_rl.errors import UserError
from nemo_rl.generation.backends import engine_spec
from nemo_rl.generation.config import GenerationConfig
from nemo_rl.generation.protocol import Request
from nemo_rl.nn import pretrained
from nemo_rl.nn.sampling import Sampling
from nemo_rl.nn.vision_tower import VisionTower
from tests.support import jobs, oracle, vision
from tests.support.training import TOLERANCE, config
from tests.support.vision import picture, png, user
from tests.support.vllm_jobs import SETTINGS, grpo, refit

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("vllm"), reason="needs the vllm extra")]

# The first two have equal tokens, and their images end within a block of the prefix cache.
CONVERSATIONS = [
    [user(picture(0), "what is in this picture")],
    [user(picture(1), "what is in this picture")],
    [user(picture(0), "what"), {"role": "assistant", "content": "so"}, user(picture(2, width=32), picture(0), "now")],
    [user("nothing")],
]


def start(folder, processor_kwargs=None, vllm_kwargs=None, **options):
    info = ModelInfo.open(config(folder, processor_kwargs=processor_kwargs or {}))
    settings = GenerationConfig(**SETTINGS | {"vllm_kwargs": SETTINGS["vllm_kwargs"] | (vllm_kwargs or {})})
    options |= {"image_processor": info.encoder.image_processor}
    return engine_spec(
        settings, False, folder, info.config, "float32", info.stops(settings), 160, **options
    ).make(), info


def requests_for(info, conversations, length=2, **sampling):
    prompts = [make_prompt(info.encoder, messages, None) for messages in conversations]
    return {
        index: Request(np.int32(prompt), Sampling(**sampling), length, seed=index, images=prompt.images)
        for index, prompt in enumerate(prompts)
    }


def complete(engine, requests):
    finished = engine.generate(requests)
    while len(finished) < len(requests):
        finished |= engine.generate({})
    return [finished[index] for index in requests]


def error(info, plain, conversations, completions):
    expected = [
        plain.logprobs(messages, completion.tokens.tolist(), info.placeholder_ids)
        for messages, completion in zip(conversations, completions, strict=True)
    ]
    return oracle.error(np.concatenate([completion.logprobs for completion in completions]), torch.cat(expected))


def refit_from(engine, folder, trains_tower, **options):
    weights = pretrained.named_weights(pretrained.load_model(folder, torch.float32, whole=trains_tower))
    worker = SimpleNamespace(weights=lambda: ((name, tensor.detach()) for name, tensor in weights.items()))
    refit(engine, worker, pretrained.load_config(folder), trains_tower=trains_tower, **options)


def _with_a_frozen_tower(folder, processor_kwargs=None):
    engine, info = start(folder, processor_kwargs)
    plain = vision.Oracle(folder, **processor_kwargs or {})
    first = complete(engine, requests_for(info, CONVERSATIONS[:1]))  # as in an evaluation, with no refit
    assert error(info, plain, CONVERSATIONS[:1], first) < TOLERANCE

    encoded = []
    encode = VisionTower.encode
    with replaced(VisionTower, "encode", lambda tower, image: encoded.append(image) or encode(tower, image)):
        conversations = [*CONVERSATIONS[1:], CONVERSATIONS[1]]
        completions = complete(engine, requests_for(info, conversations))
        assert error(info, plain, conversations, completions) < TOLERANCE
        refit_from(engine, folder, trains_tower=False)
        assert (
            error(info, plain, CONVERSATIONS[:1], complete(engine, requests_for(info, CONVERSATIONS[:1]))) < TOLERANCE
        )
    reported = [features.digest for completion in completions for features in completion.features]
    assert len(encoded) == 2 and sorted(reported) == sorted(image.digest for image in encoded)


def test_images_are_told_apart_and_encoded_once_and_a_frozen_tower_outlasts_sleep(in_vllm, vision_folder):
    in_vllm(_with_a_frozen_tower, vision_folder("idefics3"))


def _with_a_trained_tower(folder, other):
    engine, info = start(folder, has_policy=True, trains_tower=True, in_flight="recompute")
    conversations = CONVERSATIONS[2:3]
    refit_from(engine, folder, trains_tower=True)
    assert engine.generate(requests_for(info, conversations, length=10)) == {}
    refit_from(engine, other, trains_tower=True, version=2, sleeps=False)
    (completion,) = engine.generate({}).values()
    for version, weights in ((1, folder), (2, other)):
        expected = vision.Oracle(weights).logprobs(conversations[0], completion.tokens.tolist(), info.placeholder_ids)
        sampled = completion.versions == version
        assert sampled.any() and oracle.error(completion.logprobs[sampled], expected[sampled]) < TOLERANCE


def test_a_running_request_is_recomputed_with_a_refits_tower(in_vllm, vision_folder, tmp_path):
    in_vllm(_with_a_trained_tower, vision_folder("qwen3_vl"), vision.save_model(tmp_path, "qwen3_vl", seed=1))


def _is_refused(folder):
    engine, info = start(folder)
    with pytest.raises(UserError, match=r"lacks the model's bidirectional.*policy\.generation\.backend=transformers"):
        engine.generate(requests_for(info, CONVERSATIONS[:1]))


def test_gemma_3s_images_are_refused_by_a_backend_whose_attention_is_only_causal(in_vllm, vision_folder):
    in_vllm(_is_refused, vision_folder("gemma3"))


def check_grpo(in_vllm, model, folder, *extra):
    rows = [{"prompt": "what", "image": f"{seed}.png", "answer": "1"} for seed in (0, 1)]
    for seed in (0, 1):
        (folder / f"{seed}.png").write_bytes(png(seed))
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = f"data.train={{data_path:{folder / 'rows.jsonl'},split_validation_size:0}}"
    sampling = "policy.generation={temperature:1.5,top_k:40}"
    in_vllm(grpo, [*jobs.tiny_job(model, folder, 2), *jobs.FEW_TOKENS, data, sampling, *extra])
    metrics = jobs.read_lines(folder / "run" / "metrics.jsonl")
    assert [row["train/grad_norm"] > 0 for row in metrics] == [True] * 2
    assert all(1 <= row["train/token_mult_prob_error"] < 1.001 for row in metrics)


def test_grpo_with_a_trained_tower_agrees_with_vllm(in_vllm, vision_folder, tmp_path):
    check_grpo(in_vllm, vision_folder("qwen3_5"), tmp_path, "policy.train_vision_tower=true")
