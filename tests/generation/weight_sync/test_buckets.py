import torch

from nemo_rl.generation.weight_sync.buckets import contents_of, pack, size_of, unpack
from nemo_rl.nn.weight_files import buckets


def test_a_bucket_is_bounded_unless_it_is_one_tensor():
    weights = [(str(index), torch.zeros(size)) for index, size in enumerate([3, 3, 3, 20, 1])]
    assert [list(bucket) for bucket in buckets(weights, limit=32)] == [["0", "1"], ["2"], ["3"], ["4"]]


def test_a_bucket_comes_out_of_its_buffer_bit_for_bit():
    bucket = {"a": torch.randn(3, 4).bfloat16().T, "b": torch.randn(5), "c": torch.tensor(7)}
    buffer = torch.empty(size_of(contents_of(bucket)), dtype=torch.uint8)
    pack(bucket, buffer)
    torch.testing.assert_close(unpack(buffer, contents_of(bucket)), bucket, rtol=0, atol=0)
