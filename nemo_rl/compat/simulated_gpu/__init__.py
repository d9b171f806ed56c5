"""A simulated GPU, on which the real policy workers run with no real GPU: for `nemo-rl estimate` and for tests.

It computes no values. It counts memory, FLOPs, bytes moved, collectives and waits, and it raises an error where a GPU
would refuse a tensor that was left on the host. It needs the CUDA build of torch on Linux, and is written for
torch 2.14 and Triton 3.8, neither of which offers a supported way to do this.

    device.py        `simulated_gpu`, the entry point: replaces torch.cuda, the CUDA driver and Triton's launches
    fake_tensors.py  runs each operation on tensors that have no values
    meter.py         the rules of counting

The patches are permanent, so a simulation needs a process to itself.
"""


def patch(owner: object, name: str, value: object) -> None:
    """Replace an attribute of a module or class for the rest of the process.

    Raises AttributeError if there is no such attribute, so that a rename cannot go unnoticed.
    """
    getattr(owner, name)
    setattr(owner, name, value)
