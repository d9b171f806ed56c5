import pytest
import torch

from nemo_rl.batch import Batch


@pytest.fixture
def batch():
    batch = Batch.from_sequences([[1, 2, 3, 4], [], [5], [6, 7, 8]], [[1, 0, 1, 0], [], [1], [0, 1, 1]])
    return batch.with_targets(value=torch.tensor([3.0, 7.0, 8.0])).with_sequences(id=torch.arange(4))


def test_a_first_token_is_never_a_target(batch):
    assert batch.target_counts.tolist() == [1, 0, 0, 2]


def test_nothing_from_the_last_target_on_is_fed(batch):
    assert batch.fed_lengths.tolist() == [2, 0, 0, 2]


def test_selection_keeps_every_column_with_its_sequence(batch):
    chosen = batch.select([3, 1, 0])
    assert chosen.tokens.tolist() == [6, 7, 8, 1, 2, 3, 4]
    assert chosen.per_target["value"].tolist() == chosen.tokens[chosen.mask].tolist() == [7, 8, 3]
    assert chosen.per_sequence["id"].tolist() == [3, 1, 0]
    assert len(batch.select([])) == batch.select([]).num_targets == 0


def test_columns_and_masks_of_the_wrong_length_are_refused(batch):
    with pytest.raises(ValueError, match="has 2 values, but needs 3"):
        batch.with_targets(other=torch.zeros(2))
    with pytest.raises(ValueError, match="mask of its own length"):
        Batch.from_sequences([[1, 2]], [[1]])
