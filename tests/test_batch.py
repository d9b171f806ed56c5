import pytest
import torch

from nemo_rl.batch import Batch
from nemo_rl.errors import UserError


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
    with pytest.raises(UserError, match="has 2 rows, but needs 3"):
        batch.with_targets(other=torch.zeros(2))
    with pytest.raises(UserError, match="mask of its own length"):
        Batch.from_sequences([[1, 2]], [[1]])


@pytest.mark.parametrize(
    ("tokens", "masks", "message"),
    [
        ([[1, 2]], [[1, 1], [1]], "1 sequences and 2 masks"),
        ([1, 2], [0, 1], "Sequence 0 must be a list of whole numbers"),
        (["12"], [[0, 1]], "Sequence 0 must be a list of whole numbers"),
        ([[1, 2], [1.5, 2]], [[0, 1]] * 2, "Sequence 1 must be a list of whole numbers"),
        ([[1, [2]]], [[0, 1]], "Sequence 0 must be a list of whole numbers"),
        ([[1, 2]], [[0, 0.5]], "must be a list of 0 and 1"),
        ([[1, 2]], [[-100, 2]], "must be a list of 0 and 1"),
        (None, None, "tokens must be a list"),
    ],
)
def test_what_is_no_list_of_ids_with_its_mask_is_refused(tokens, masks, message):
    with pytest.raises(UserError, match=message):
        Batch.from_sequences(tokens, masks)


def test_tensors_arrays_and_lists_make_the_same_batch():
    ids, mask = torch.tensor([[1, 2, 3], [4, 5, 6]]), torch.tensor([[0, 1, 1], [0, 0, 1]])
    for tokens, masks in [(ids, mask), (ids.numpy(), mask.bool().numpy()), (ids.tolist(), mask.float().tolist())]:
        batch = Batch.from_sequences(tokens, masks).with_targets(value=[1, 2, 3])
        assert batch.tokens[batch.mask].tolist() == [2, 3, 6]


def test_one_value_for_each_sequence_is_pointed_to_spread(batch):
    with pytest.raises(UserError, match=r"use batch.spread"):
        batch.with_targets(advantage=[1, 2, 3, 4])
    assert batch.spread([1, 2, 3, 4]).tolist() == [1, 4, 4]


def test_sums_and_means_over_sequences(batch):
    assert batch.sequence_sums(batch.per_target["value"]).tolist() == [3, 0, 0, 15]
    assert batch.sequence_means(batch.per_target["value"]).tolist() == [3, 0, 0, 7.5]


@pytest.mark.parametrize("values", [[True, True, True], [1, 1, 1], [True, False, True], [1, 0, 1]])
def test_bools_and_whole_numbers_are_counted_and_averaged_as_floats_are(batch, values):
    for reduce in (batch.sequence_sums, batch.sequence_means, batch.episode_means):
        assert reduce(torch.tensor(values)).tolist() == reduce(torch.tensor(values).float()).tolist()


def test_a_bool_for_each_sequence_selects_too(batch):
    assert batch.select(batch.target_counts > 0).per_sequence["id"].tolist() == [0, 3]


@pytest.mark.parametrize(
    ("reduction", "weights"),
    [
        ("token_mean", [1 / 3] * 3),
        ("sum", [1] * 3),
        ("sequence_mean", [1 / 2, 1 / 4, 1 / 4]),
        ("sequence_sum", [1 / 2] * 3),
    ],
)
def test_each_reduction_weighs_the_targets_as_defined(batch, reduction, weights):
    assert batch.loss_weights(reduction).tolist() == pytest.approx(weights)


def test_minibatches_keep_an_episodes_sequences_together(batch):
    parts = batch.with_sequences(episode=[0, 1, 1, 2]).minibatches(2)
    assert [part.per_sequence["id"].tolist() for part in parts] == [[0, 1, 2], [3]]
