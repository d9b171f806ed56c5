import pytest
import torch

from nemo_rl.batch import Batch
from nemo_rl.nn.outputs import OutputSpec
from nemo_rl.packing.layout import lay_out
from nemo_rl.packing.plan import Fixed, FlopsModel, Packed, plan
from tests.support import oracle, tiny
from tests.support.batches import random_batch, sequence_rows, supervised
from tests.support.training import TOLERANCE, config


def only_layout(batch, mode, **options):
    (microbatch,) = plan(batch, mode, FlopsModel()).microbatches
    return lay_out(batch.select(microbatch.sequences), microbatch, **options), microbatch


def test_the_kernels_indices_for_a_prompt_with_two_completions():
    prompt = [1, 2, 3, 4]
    batch = Batch.from_sequences([[*prompt, 5, 6, 7], [*prompt, 8, 9]], [[0] * 4 + [1] * 3, [0] * 4 + [1] * 2])
    layout, _ = only_layout(batch, Packed(16))
    assert layout.tokens.tolist() == [[1, 2, 3, 4, 5, 6, 8]]
    assert layout.positions.tolist() == [[0, 1, 2, 3, 4, 5, 4]]
    assert layout.segments.query_offsets.tolist() == [0, 6, 7]
    assert layout.segments.key_offsets.tolist() == [0, 6, 11]
    assert layout.segments.key_rows.tolist() == [0, 1, 2, 3, 4, 5, 0, 1, 2, 3, 6]
    assert layout.segments.query_offsets.dtype == layout.segments.key_offsets.dtype == torch.int32
    assert list(zip(layout.sources.tolist(), layout.labels.tolist(), strict=True)) == [
        (3, 5), (4, 6), (5, 7), (3, 8), (6, 9),
    ]  # fmt: skip


def test_every_target_is_predicted_from_exactly_its_own_history():
    for seed in range(150):
        batch = random_batch(seed)
        for microbatch in plan(batch, Packed(64, alignment=8), FlopsModel(), shards=2).microbatches:
            part = batch.select(microbatch.sequences)
            layout = lay_out(part, microbatch)
            offsets, visible = layout.segments.query_offsets.tolist(), {}
            for start, end, keys in zip(offsets[:-1], offsets[1:], sequence_rows(layout.segments), strict=True):
                visible |= {row: keys[: len(keys) - (end - 1 - row)] for row in range(start, end)}  # bottom-right
            for source, position in zip(layout.sources.tolist(), part.mask.nonzero()[:, 0], strict=True):
                start = part.offsets[part.offsets <= position].max()
                assert layout.tokens[0, visible[source]].tolist() == part.tokens[start:position].tolist()
                assert layout.positions[0, visible[source]].tolist() == list(range(position - start))


def test_labels_never_cross_a_boundary():
    batch = supervised([[5, 6, 7], [8, 9]])
    for mode in (Packed(8), Fixed(2)):
        layout, _ = only_layout(batch, mode)
        assert layout.labels.tolist() == [6, 7, 9]
        assert layout.tokens.flatten()[layout.sources].tolist() == [5, 6, 8]


@pytest.mark.parametrize(("size", "offsets"), [(8, [0, 3, 8]), (12, [0, 3, 8, 12])])
def test_offsets_cover_the_padding_and_its_values_change_nothing(one_rank, model_folder, size, offsets):
    sequences = [tiny.tokens(4, 0), tiny.tokens(6, 1)]
    batch, mode = supervised(sequences), Packed(size, size, "concatenative", share_prefixes=False)
    packed_model = one_rank.build(config(model_folder())).worker.packed_model
    results = []
    for pad_id in (0, 17):
        layout, _ = only_layout(batch, mode, pad_id=pad_id)
        assert layout.segments.query_offsets.tolist() == layout.segments.key_offsets.tolist() == offsets
        assert layout.tokens.shape == (1, size)
        results.append(packed_model(layout, OutputSpec(), chunked_head=True)["logprobs"])
    assert torch.equal(*results)
    expected = oracle.all_logprobs(oracle.load(model_folder()), sequences, sequences)
    assert oracle.error(results[0], torch.cat(expected)) < TOLERANCE
