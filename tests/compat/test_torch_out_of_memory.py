import pytest
import torch

from nemo_rl.compat.torch_out_of_memory import is_out_of_memory
from nemo_rl.errors import OutOfMemory, UserError


def test_the_cpu_allocators_failure_is_recognised_and_still_has_no_type_of_its_own():
    with pytest.raises(RuntimeError) as failure:
        torch.empty(2**60, dtype=torch.uint8)  # more than any address space, so nothing is allocated
    assert is_out_of_memory(failure.value)
    assert not isinstance(failure.value, torch.OutOfMemoryError | MemoryError)


def test_our_errors_are_judged_by_their_type():
    assert is_out_of_memory(OutOfMemory("Lower the batch size."))
    assert not is_out_of_memory(UserError("If it runs out of memory, lower the batch size."))
    assert not is_out_of_memory(RuntimeError("shapes differ"))
