import math

import numpy as np
import pytest
import torch

from nemo_rl.generation.drawing import BLOCK, draw_in_torch, draw_natively

pytestmark = pytest.mark.parametrize("draw", [draw_in_torch, draw_natively])


@pytest.mark.parametrize("vocabulary", [1, 7, BLOCK, 3 * BLOCK + 5])
def test_a_draw_is_the_inverse_of_the_cumulative_distribution(draw, vocabulary):
    torch.manual_seed(0)
    logits = 3 * torch.randn(3, vocabulary)
    rows = torch.randint(3, (500,))
    uniforms = torch.rand(500, dtype=torch.float64)
    tokens, logprobs = draw(logits, rows.tolist(), uniforms.tolist())

    probabilities = logits.double().softmax(-1)
    ends = probabilities.cumsum(1)[rows, tokens]
    starts = ends - probabilities[rows, tokens]
    rounding = 2 * torch.finfo(torch.float32).eps  # float32 probabilities add up to 1 only this closely
    assert ((starts - rounding <= uniforms) & (uniforms < ends + rounding)).all()
    assert logprobs == pytest.approx(probabilities[rows, tokens].log().tolist(), abs=1e-5)


def test_a_token_of_probability_zero_is_not_drawn_even_at_the_bounds(draw):
    logits = torch.full((1, 4 * BLOCK + 1), -torch.inf)
    possible = [BLOCK + 3, BLOCK + 9, 3 * BLOCK, 3 * BLOCK + 1]
    logits[0, possible] = 5
    tokens, _ = draw(logits, [0] * 5, [0, 0.25, np.nextafter(0.5, 0), 0.5, np.nextafter(1, 0)])
    assert tokens == [possible[index] for index in (0, 1, 1, 2, 3)]


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_logit_that_is_not_finite_gives_a_logprob_of_nan(draw, value):
    logits = torch.zeros(2, 300)
    logits[0, 280] = value
    tokens, logprobs = draw(logits, [0, 1], [0.5, 0.5])
    assert 0 <= tokens[0] < 300 and list(map(math.isnan, logprobs)) == [True, False]
