import numpy as np
import pytest
import torch

from nemo_rl.generation.drawing import BLOCK, draw_tokens


@pytest.mark.parametrize("vocabulary", [1, 7, BLOCK, 3 * BLOCK + 5])
def test_a_draw_is_the_inverse_of_the_cumulative_distribution(vocabulary):
    torch.manual_seed(0)
    probabilities = (3 * torch.randn(3, vocabulary)).softmax(-1)
    rows = torch.randint(3, (500,))
    uniforms = torch.rand(500, dtype=torch.float64)
    tokens = draw_tokens(probabilities, rows, uniforms)
    ends = probabilities.double().cumsum(1)[rows, tokens]
    starts = ends - probabilities[rows, tokens]
    rounding = 2 * torch.finfo(torch.float32).eps  # the probabilities add up to 1 only this closely
    assert ((starts - rounding <= uniforms) & (uniforms < ends + rounding)).all()


def test_a_token_of_probability_zero_is_not_drawn_even_at_the_bounds():
    probabilities = torch.zeros(1, 4 * BLOCK + 1)
    possible = [BLOCK + 3, BLOCK + 9, 3 * BLOCK]
    probabilities[0, possible] = torch.tensor([0.25, 0.25, 0.5])
    uniforms = torch.tensor([0, 0.25, np.nextafter(0.5, 0), 0.5, np.nextafter(1, 0)], dtype=torch.float64)
    tokens = draw_tokens(probabilities, torch.zeros(5, dtype=torch.int64), uniforms)
    assert tokens.tolist() == [possible[index] for index in (0, 1, 1, 2, 2)]


def test_a_row_of_nan_gives_a_token_of_the_vocabulary():
    token = draw_tokens(torch.full((1, 300), torch.nan), torch.tensor([0]), torch.tensor([0.5], dtype=torch.float64))
    assert 0 <= token.item() < 300
