import random

from nemo_rl.generation.driver import deal
from nemo_rl.generation.protocol import Request


def test_each_request_goes_to_one_replica_and_loads_differ_by_less_than_one_request():
    lengths = [int(random.Random(seed).lognormvariate(5, 1)) for seed in range(50)]
    dealt = deal({index: Request([0] * length, 4, 16, 0) for index, length in enumerate(lengths)}, replicas=4)
    assert sorted(index for own in dealt for index in own) == list(range(50))
    loads = [sum(lengths[index] + 64 for index in own) for own in dealt]
    assert max(loads) - min(loads) <= sorted(lengths)[10] + 64
