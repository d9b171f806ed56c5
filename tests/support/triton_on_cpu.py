"""Runs Triton kernels without a GPU, in one of two modes: `interpret` and `compile_for_sm_90`.

A mode patches Triton for the rest of the process, so it is given to `process` as the initializer of a new one.
"""

import multiprocessing
import os
import pickle
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from nemo_rl.compat.hidden_imports import reveal
from tests.support import heap


class Launch(NamedTuple):
    kernel: str
    arguments: dict
    traffic: tuple[int, int]  # the distinct bytes that the kernel read, and those that it wrote


launches = []  # under `interpret`: a `Launch` for each kernel that has run
assemblies = []  # under `compile_for_sm_90`: each launched kernel's code by format, such as "ptx" and "cubin"


def process(initializer):
    """An executor with one fresh process, which first calls `initializer`."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, (pickle.dumps(initializer),))


def _start(pickled_initializer):
    heap.prepare_process()  # before unpickling imports the initializer's module
    pickle.loads(pickled_initializer)()


def _skip_autotuning():
    from nemo_rl.compat.triton_autotuner import disable_autotuning

    disable_autotuning()


def interpret():
    """From now on, kernels run on CPU tensors, in float32, and are recorded in `launches`."""
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported
    _skip_autotuning()
    _fill_gaps_of_the_interpreter()
    _record_launches()
    patch_language_once_per_launch()


def patch_language_once_per_launch():
    """Speed up Triton's interpreter, which patches `triton.language` anew whenever a kernel calls a helper function.

    The patches last until the launch ends, and depend only on the module that defines the function.
    """
    from triton.runtime import interpreter

    patch_language = interpreter._patch_lang
    launch = interpreter.GridExecutor.__call__
    scopes = {}  # for the running launch, by module

    def patch_once(function):
        module = id(function.__globals__)
        if module not in scopes:
            scopes[module] = patch_language(function)
        return scopes[module]

    def launch_unpatched(executor, *args, **kwargs):
        scopes.clear()
        return launch(executor, *args, **kwargs)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch_unpatched


def _fill_gaps_of_the_interpreter():
    """Provide what compiled kernels can do, and interpreted ones cannot."""
    import triton
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime import interpreter

    globals()["tl"] = tl  # for the next two functions
    libdevice.rsqrt = triton.jit(_rsqrt)
    libdevice.tanh = triton.jit(_tanh)

    convert_argument = interpreter._implicit_cvt

    def convert_floats_too(argument):
        if isinstance(argument, float):
            return tl.tensor(interpreter.TensorHandle(np.float32([argument]), tl.float32), tl.float32)
        return convert_argument(argument)

    interpreter._implicit_cvt = convert_floats_too

    class LoopIndex(int):
        """In a compiled kernel a loop's index is a tensor, and flash-linear-attention calls `to` on it."""

        def to(self, dtype):
            return tl.full((), int(self), dtype)

    run = interpreter.InterpretedFunction.run

    def run_with_loop_indices(kernel, *args, **kwargs):
        if kernel.fn.__module__.startswith("fla."):
            kernel.fn.__globals__["range"] = lambda *bounds: map(LoopIndex, range(*bounds))
        run(kernel, *args, **kwargs)

    interpreter.InterpretedFunction.run = run_with_loop_indices


def _rsqrt(values):
    return tl.rsqrt(values)  # noqa: F821


def _tanh(values):
    return 2 * tl.sigmoid(2 * values) - 1  # noqa: F821


def _record_launches():
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder

    load = InterpreterBuilder.create_masked_load
    store = InterpreterBuilder.create_masked_store
    run = InterpretedFunction.run
    # For the running kernel: the bytes that it has touched at each address.
    read = {}
    written = {}

    def sizes_by_address(pointers, mask):
        size = pointers.get_element_ty().primitive_bitwidth // 8
        return dict.fromkeys(pointers.data[mask.data].tolist(), size)

    def recording_load(builder, pointers, mask, *args, **kwargs):
        read.update(sizes_by_address(pointers, mask))
        return load(builder, pointers, mask, *args, **kwargs)

    def recording_store(builder, pointers, value, mask, *args, **kwargs):
        written.update(sizes_by_address(pointers, mask))
        return store(builder, pointers, value, mask, *args, **kwargs)

    def recording_run(kernel, *args, **kwargs):
        read.clear()
        written.clear()
        run(kernel, *args, **kwargs)
        arguments = dict(zip(kernel.arg_names, args, strict=False), **kwargs)
        launches.append(Launch(kernel.fn.__name__, arguments, traffic=(sum(read.values()), sum(written.values()))))

    InterpreterBuilder.create_masked_load = recording_load
    InterpreterBuilder.create_masked_store = recording_store
    InterpretedFunction.run = recording_run


def compile_for_sm_90():
    """From now on, a launch only compiles its kernel for an H100, and records the result in `assemblies`."""
    os.environ["TRITON_INTERPRET"] = "0"
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    _skip_autotuning()
    reveal("fla")
    import fla.utils  # noqa: F401  # before the stand-in driver exists, which could not answer its questions

    target = GPUTarget("cuda", 90, 32)
    driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    )
    run = JITFunction.run

    def compile_only(kernel, *args, warmup, **kwargs):
        assemblies.append(run(kernel, *args, warmup=True, **kwargs).asm)

    JITFunction.run = compile_only
