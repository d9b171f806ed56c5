import json
import shutil
from collections import Counter
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from transformers import DynamicCache

from nemo_rl.batch import Batch
from nemo_rl.generation.sampler import Sampler
from nemo_rl.nn import pretrained
from nemo_rl.nn.sampling import Sampling
from nemo_rl.policy.driver import Policy
from nemo_rl.runtime.local import LocalGroup
from tests.support import engines, oracle, tiny
from tests.support.engines import Asked, as_lists, engine_for, generate, refit
from tests.support.ranks import streamed_weights
from tests.support.training import TOLERANCE, config

REQUESTS = [Asked(tiny.tokens(length, seed), 4, 12, seed) for seed, length in enumerate([9, 3, 9, 6])]


def sampled(engine, sampling, requests=REQUESTS):
    return engines.sampled(engine, sampling, requests)


def general_engine(folder, **settings):
    """An engine that runs the model's own forward. test_paged_decoder.py counts what the other decoder computes."""
    return engine_for(folder, fused=False, **settings)


def record_inputs(engine):
    shapes = []
    engine.model.get_input_embeddings().register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape))
    return shapes


@pytest.mark.parametrize(
    "architecture",
    [
        "llama",
        "mistral",
        "gemma2",
        "gpt2",
        "jamba",
        "lfm2",
        "bloom",
        "bamba",
        "qwen3_5_text",
        "nemotron_h",
        "gemma4_text",
    ],
)
def test_logprobs_match_the_oracle_and_come_from_the_cache(model_folder, architecture):
    folder = model_folder(architecture)
    engine = general_engine(folder)
    shapes = record_inputs(engine)
    sequences, masks, logprobs = sampled(engine, Sampling())
    assert oracle.error(logprobs, torch.cat(oracle.all_logprobs(oracle.load(folder), sequences, masks))) < TOLERANCE
    assert sum(rows for rows, width in shapes if width > 1) == len(REQUESTS)  # each prompt is prefilled once


@pytest.mark.parametrize(
    ("architecture", "joins"),
    [("llama", True), ("mistral", True), ("gemma2", True), ("gpt2", True), ("jamba", False), ("lfm2", False)],
)
def test_requests_that_arrive_late_start_at_once_and_join_the_running_batch(model_folder, architecture, joins):
    engine, folder = general_engine(model_folder(architecture)), model_folder(architecture)
    engine._stops = replace(engine._stops, ids=frozenset())
    groups = [Asked(tiny.tokens(length, n), 1, new, n) for n, (length, new) in enumerate([(3, 30), (14, 9), (2, 2)])]
    shapes, finished = record_inputs(engine), []
    for number in range(4):
        arriving = {number: groups[number].requests(Sampling())[0]} if number < 3 else {}
        finished.append(engine.generate(arriving))
    assert [set(completions) for completions in finished] == [set(), set(), {1, 2}, {0}]
    assert any(rows > 1 for rows, _ in shapes) == joins
    for number, completion in (finished[2] | finished[3]).items():
        prompt, sample = groups[number].prompt, as_lists(completion)
        expected = oracle.logprobs(
            oracle.load(folder), prompt + sample.tokens, [0] * len(prompt) + [1] * len(sample.tokens)
        )
        assert oracle.error(torch.tensor(sample.logprobs), expected) < TOLERANCE


def test_a_backlog_fills_the_room_that_finished_sequences_leave(model_folder):
    engine = general_engine(model_folder(), batch_size=4)
    engine._stops = replace(engine._stops, ids=frozenset())
    shapes = record_inputs(engine)
    generate(engine, [Asked([5, 10 + n], 1, 2 if n else 12, n) for n in range(10)], Sampling())
    assert max(rows for rows, _ in shapes) == 4
    assert sum(width == 1 for _, width in shapes) == 11  # the long one's steps served all the others


def test_requests_with_other_settings_run_side_by_side(model_folder):
    engine, asked = engine_for(model_folder()), Asked([5, 6, 7], 1, 6, 1)
    settings = [Sampling(0), Sampling(2.0, top_k=9)]
    together = engine.generate({n: asked.requests(sampling)[0] for n, sampling in enumerate(settings)})
    assert [together[n].tokens.tolist() for n in (0, 1)] == [
        generate(engine, [asked], sampling)[0][0].tokens for sampling in settings
    ]


def test_each_request_of_a_batch_is_sampled_with_its_settings(model_folder):
    with closing(Sampler(LocalGroup(engine_for(model_folder())))) as sampler:
        engines.check_mixed_settings(sampler, model_folder())


@pytest.mark.parametrize("architecture", ["llama", "mistral", "gemma2", "gpt2"])
@pytest.mark.parametrize("lengths", [1, 2])
def test_prompts_of_one_length_compute_their_common_opening_once(model_folder, architecture, lengths):
    folder, opening = model_folder(architecture), tiny.tokens(30, 0)
    requests = [Asked([*opening, *[10 + n] * (3 - n % lengths)], 2, 6, n) for n in range(8)]
    shapes = record_inputs(engine := general_engine(folder))
    sequences, masks, logprobs = sampled(engine, Sampling(), requests)
    assert oracle.error(logprobs, torch.cat(oracle.all_logprobs(oracle.load(folder), sequences, masks))) < TOLERANCE
    assert shapes[:2] == [(lengths, 30), (8, 3)]


def test_a_model_that_counts_its_positions_from_an_offset_is_sampled_from_its_own_forward(model_folder):
    folder = model_folder("roberta")
    sequences, masks, logprobs = sampled(engine_for(folder), Sampling())
    assert oracle.error(logprobs, torch.cat(oracle.all_logprobs(oracle.load(folder), sequences, masks))) < TOLERANCE


def test_a_cache_that_cannot_be_reordered_is_not_used(model_folder, monkeypatch, caplog):
    monkeypatch.setattr(DynamicCache, "reorder_cache", lambda self, rows: self.batch_select_indices(rows * 0))
    sequences, masks, logprobs = sampled(general_engine(model_folder()), Sampling())
    expected = oracle.all_logprobs(oracle.load(model_folder()), sequences, masks)
    assert oracle.error(logprobs, torch.cat(expected)) < TOLERANCE
    assert "Generating without it" in caplog.text


@pytest.mark.parametrize(
    "settings", [{"temperature": 0.5}, {"temperature": 1}, {"temperature": 1.5}, {"top_p": 0.8}, {"top_k": 5}]
)
def test_equal_weights_give_an_importance_ratio_of_one(one_rank, model_folder, settings):
    folder, sampling = model_folder(), Sampling(**settings)
    sequences, masks, generated = sampled(engine_for(folder), sampling)
    policy = Policy(one_rank.build(config(folder)), config(folder))
    trained = policy.logprobs(Batch.from_sequences(sequences, masks), sampling)
    assert ((trained - generated).exp() - 1).abs().max() < TOLERANCE
    expected = oracle.all_logprobs(oracle.load(folder), sequences, masks, **settings)
    assert oracle.error(generated, torch.cat(expected)) < TOLERANCE


def test_tokens_are_drawn_with_their_probabilities(model_folder):
    prompt, draws = tiny.tokens(5, 0), 4000
    (group,) = generate(engine_for(model_folder()), [Asked(prompt, draws, 1, seed=0)], Sampling(0.7))
    counts = Counter(completion.tokens[0] for completion in group)
    expected = (oracle.load(model_folder())(torch.tensor([prompt])).logits[0, -1] / 0.7).softmax(-1)
    observed = torch.tensor([counts[token] / draws for token in range(len(expected))])
    assert ((observed - expected).abs() < 4 * (expected / draws).sqrt() + 1 / draws).all()


def test_greedy_decoding_matches_transformers(model_folder):
    model = oracle.load(model_folder())
    for request, group in zip(REQUESTS, generate(engine_for(model_folder()), REQUESTS, Sampling(0)), strict=True):
        expected = model.generate(torch.tensor([request.prompt]), do_sample=False, max_new_tokens=12)[0].tolist()
        assert all(request.prompt + completion.tokens == expected for completion in group)


def test_finished_sequences_are_no_longer_computed(model_folder):
    engine = general_engine(model_folder(), ids=list(range(10, 20)))
    shapes = record_inputs(engine)
    groups = generate(engine, REQUESTS, Sampling())
    assert len({len(completion.tokens) for group in groups for completion in group}) > 2
    histories = {
        (n, *c.tokens[:end]) for n, group in enumerate(groups) for c in group for end in range(1, len(c.tokens))
    }
    assert sum(rows for rows, _ in shapes[1:]) == len(histories)


def test_generation_ends_at_the_first_stop(model_folder):
    engine, tokenizer = engine_for(model_folder(), ids=[7], strings=["ab", "q"]), tiny.tokenizer()

    def stops(tokens):
        return tokens[-1] in (7, tiny.EOS) or any(stop in tokenizer.decode(tokens) for stop in ("ab", "q"))

    (group,) = generate(engine, [Asked([5, 6], 200, 10, seed=0)], Sampling(5.0))
    for completion in group:
        assert not any(stops(completion.tokens[:end]) for end in range(1, len(completion.tokens)))
        assert (completion.stop_reason == "length") == (not stops(completion.tokens))
        assert (completion.stop_reason == "stop_token") == (completion.tokens[-1] in (7, tiny.EOS))
        assert len(completion.tokens) == 10 or completion.stop_reason != "length"
    assert {completion.stop_reason for completion in group} == {"length", "stop_token", "stop_string"}


def test_samples_depend_on_the_seed_and_not_on_the_batch(model_folder):
    together = sampled(engine_for(model_folder()), Sampling())[0]
    assert together == sampled(engine_for(model_folder(), batch_size=1), Sampling())[0]
    assert len(set(map(tuple, together))) == len(together)
    reseeded = [Asked(request.prompt, 4, 12, request.seed + 1) for request in REQUESTS]
    assert not any(sequence in together for sequence in sampled(engine_for(model_folder()), Sampling(), reseeded)[0])


def test_a_refitted_engine_equals_a_fresh_one(model_folder):
    engine, other = engine_for(model_folder()), model_folder(seed=1)
    before = sampled(engine, Sampling())
    engine.start_refit()
    for name, tensor in oracle.load(other).named_parameters():
        engine.load_weights({name: tensor.detach()})
    engine.finish_refit(policy_version=3)
    after, fresh = sampled(engine, Sampling()), sampled(engine_for(other), Sampling())
    assert before[0] != after[0] == fresh[0]
    assert torch.equal(after[2], fresh[2])
    assert generate(engine, REQUESTS, Sampling())[0][0].versions[0] == 3


def test_a_refit_with_a_tensor_left_out_raises(model_folder):
    engine = engine_for(model_folder())
    weights = {name: tensor.detach() for name, tensor in oracle.load(model_folder()).named_parameters()}
    del weights["model.norm.weight"]
    engine.start_refit()
    engine.load_weights(weights)
    with pytest.raises(RuntimeError, match=r"left out 1 tensors.*model\.norm\.weight"):
        engine.finish_refit(1)
    with pytest.raises(RuntimeError, match="middle of a refit"):
        generate(engine, REQUESTS, Sampling())
    with pytest.raises(RuntimeError, match="no tensor"):
        engine.load_weights({"model.norm.weight": torch.ones(1)})


def test_a_refit_keeps_ties_and_float32_buffers_bit_exact(ranks, model_folder):
    engine = engine_for(model_folder("deepseek_v3"), "bfloat16")
    workers = ranks.build(config(model_folder("deepseek_v3", seed=1), precision="bfloat16"))
    stream = workers.apply(streamed_weights)[0]
    refit(engine, stream, 1)
    assert {tensor.dtype for tensor in stream.values()} == {torch.bfloat16, torch.float32}
    for name, tensor in pretrained.named_weights(engine.model).items():
        assert torch.equal(tensor.cpu().float(), stream[name].float())
    assert engine.model.lm_head.weight is engine.model.model.embed_tokens.weight


def test_the_models_generation_config_does_not_affect_sampling(model_folder, tmp_path):
    shutil.copytree(model_folder(), tmp_path, dirs_exist_ok=True)
    path = tmp_path / "generation_config.json"
    theirs = {"do_sample": True, "top_k": 2, "repetition_penalty": 5.0, "temperature": 0.1, "suppress_tokens": [5]}
    path.write_text(json.dumps(json.loads(path.read_text()) | theirs))
    ours, plain = sampled(engine_for(str(tmp_path)), Sampling()), sampled(engine_for(model_folder()), Sampling())
    assert ours[0] == plain[0]
    assert torch.equal(ours[2], plain[2])
