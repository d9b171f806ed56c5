"""A turn of an episode reuses the cache of those before it, and samples as if it had computed its whole prompt."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from nemo_rl.generation import turn_cache
from nemo_rl.generation.protocol import Request
from nemo_rl.generation.transformers_engine import TransformersEngine
from nemo_rl.nn.pretrained import named_weights
from nemo_rl.nn.sampling import Sampling
from tests.support import oracle, tiny
from tests.support.engines import refit, stops


class Episodes:
    """Some episodes of one group, on an engine whose fed tokens are counted."""

    def __init__(self, folder, with_experts=False, fused=False):
        no_stops = replace(stops(), ids=frozenset())
        self.engine = TransformersEngine(folder, "float32", no_stops, 64, with_experts, fused_kernels=fused)
        self.model, self.fed, self.turns = oracle.load(folder), [], 0
        self.engine._decoder.can_resume  # noqa: B018, its check is not to be counted
        embedding = self.engine.model.get_input_embeddings()
        embedding.register_forward_pre_hook(lambda _, inputs: self.fed.append(inputs[0].shape))

    def turn(self, prompts):
        """Returns each prompt with what was sampled after it."""
        self.fed.clear()
        self.turns += 1
        requests = {
            n: Request(np.int32(prompt), Sampling(), 3 + n, 7, n + 10 * self.turns, episode=n)
            for n, prompt in enumerate(prompts)
        }
        self.done = self.engine.generate(requests)
        sequences = [prompt + self.done[n].tokens.tolist() for n, prompt in enumerate(prompts)]
        for n, (prompt, sequence) in enumerate(zip(prompts, sequences, strict=True)):
            expected = oracle.logprobs(self.model, sequence, [0] * len(prompt) + [1] * (3 + n))
            torch.testing.assert_close(torch.from_numpy(self.done[n].logprobs), expected, rtol=1e-4, atol=1e-4)
        return sequences

    @property
    def widest(self):
        return max(width for _, width in self.fed)


OPENING = tiny.tokens(30, 0)
FAMILIES = ["llama", "gemma2", "gemma4_text", "gpt_oss", "llama4_text", "deepseek_v3"]
FAMILIES += ["qwen3_5_text", "lfm2", "bamba", "nemotron_h", "mamba2"]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_later_turn_computes_only_its_new_tokens(model_folder, family):
    episodes = Episodes(model_folder(family))
    sequences = episodes.turn([OPENING, OPENING, OPENING[:20]])
    for turn in range(2):
        sequences = episodes.turn([sequence + tiny.tokens(2 + n * turn, n) for n, sequence in enumerate(sequences)])
        assert episodes.widest == 3 + 2 * turn


def test_the_paged_decoder_continues_and_forks_turns_without_computing_a_token_again(model_folder):
    episodes = Episodes(model_folder("qwen3"), fused=True)
    sequences = episodes.turn([OPENING, OPENING, OPENING[:20]])
    episodes.turn([sequence + tiny.tokens(4, n) for n, sequence in enumerate(sequences)])
    assert episodes.fed[0] == (3 * 5,)  # each turn's last sampled token, and the four new ones
    episodes.turn([[*OPENING, 1, 4, 5, 6, 7]])
    assert episodes.fed[0] == (5,)


def test_a_model_whose_cache_cannot_take_several_tokens_says_so_and_computes_whole_prompts(model_folder, caplog):
    episodes = Episodes(model_folder("jamba"))
    (sequence,) = episodes.turn([OPENING])
    episodes.turn([[*sequence, 5, 6]])
    assert episodes.widest == len(sequence) + 2 and "whole prompt" in caplog.text


def test_turns_that_arrive_together_take_one_forward(model_folder):
    episodes = Episodes(model_folder())
    episodes.turn([sequence + tiny.tokens(2 + n, n) for n, sequence in enumerate(episodes.turn([OPENING] * 3))])
    assert episodes.fed[0] == (3, 5) and {width for _, width in episodes.fed[1:]} == {1}


@pytest.mark.parametrize(("family", "widest"), [("llama", 5), ("qwen3_5_text", 35), ("mistral", 35)])
def test_a_fork_reuses_what_it_shares_where_the_cache_can_be_cut_and_a_sub_task_costs_nothing(
    model_folder, family, widest
):
    episodes = Episodes(model_folder(family))
    episodes.turn([OPENING])
    (main,) = episodes.turn([[*OPENING, 1, 4, 5, 6, 7]])
    assert episodes.widest == widest
    episodes.turn([tiny.tokens(9, 1)])
    episodes.turn([[*main, 4]])
    assert episodes.widest == 2


def test_a_resumed_turn_has_the_experts_of_its_whole_prompt(model_folder):
    episodes, fresh = (Episodes(model_folder("qwen3_moe"), with_experts=True) for _ in range(2))
    prompts = [sequence + tiny.tokens(2 + n, n) for n, sequence in enumerate(episodes.turn([OPENING] * 2))]
    fresh.turns = 1
    assert episodes.turn(prompts) == fresh.turn(prompts)
    assert all(np.array_equal(episodes.done[n].experts, fresh.done[n].experts) for n in range(2))


@pytest.mark.parametrize("event", ["release", "refit", "no room"])
def test_nothing_is_kept_past_the_group_or_the_weights_or_the_memory(model_folder, monkeypatch, event):
    monkeypatch.setattr(turn_cache, "MEMORY_SHARE", 0 if event == "no room" else 0.1)
    episodes = Episodes(model_folder())
    engine, room = episodes.engine, episodes.engine._turn_cache._free_bytes
    (sequence,) = episodes.turn([OPENING])
    if event == "release":
        engine.release({7})
    elif event == "refit":
        refit(engine, named_weights(engine.model), 1)
    assert engine._turn_cache._free_bytes == room
    episodes.turn([sequence])
    assert episodes.widest == len(sequence)


def test_a_released_groups_requests_are_dropped_and_the_others_go_on(model_folder):
    engine = Episodes(model_folder()).engine
    engine.generate({seed: Request(np.int32(OPENING), Sampling(), 12, seed, episode=0) for seed in (1, 2)})
    engine.release({1})
    assert list(engine.generate({})) == [2]
    engine.start_refit()
