"""Triton without a GPU. Each mode changes Triton for good, so each needs a process of its own."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import numpy as np

launches = []  # of the interpreter: each kernel's name and arguments, and the bytes that it read and wrote


def process(initializer):
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer)


def _without_tuning():
    from nemo_rl.cli.estimate.tuning import take_first_settings

    take_first_settings()


def interpret():
    """Kernels run on CPU tensors, in float32."""
    os.environ["TRITON_INTERPRET"] = "1"
    import triton
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime import interpreter

    _without_tuning()
    libdevice.rsqrt = triton.jit(_rsqrt)
    libdevice.tanh = triton.jit(_tanh)
    globals()["tl"] = tl
    convert, builder = interpreter._implicit_cvt, interpreter.InterpreterBuilder
    load, store, run = builder.create_masked_load, builder.create_masked_store, interpreter.InterpretedFunction.run
    touched = {"read": {}, "written": {}}

    def as_compiled(value):  # which makes a tensor of a float too
        if isinstance(value, float):
            return tl.tensor(interpreter.TensorHandle(np.float32([value]), tl.float32), tl.float32)
        return convert(value)

    def note(kind, pointers, mask):
        size = pointers.get_element_ty().primitive_bitwidth // 8
        touched[kind].update(dict.fromkeys(pointers.data[mask.data].tolist(), size))

    def noting_load(self, pointers, mask, *rest, **options):
        note("read", pointers, mask)
        return load(self, pointers, mask, *rest, **options)

    def noting_store(self, pointers, value, mask, *rest, **options):
        note("written", pointers, mask)
        return store(self, pointers, value, mask, *rest, **options)

    class Counter(int):  # compiled, a loop's counter is a tensor
        def to(self, dtype):
            return tl.full((), int(self), dtype)

    def noting_run(self, *args, **kwargs):
        if self.fn.__module__.startswith("fla."):
            self.fn.__globals__["range"] = lambda *bounds: map(Counter, range(*bounds))
        touched.update(read={}, written={})
        run(self, *args, **kwargs)
        given = dict(zip(self.arg_names, args, strict=False), **kwargs)
        launches.append((self.fn.__name__, given, *(sum(own.values()) for own in touched.values())))

    interpreter._implicit_cvt, interpreter.InterpretedFunction.run = as_compiled, noting_run
    builder.create_masked_load, builder.create_masked_store = noting_load, noting_store


def _rsqrt(x):
    return tl.rsqrt(x)  # noqa: F821


def _tanh(x):
    return 2 * tl.sigmoid(2 * x) - 1  # noqa: F821


def compile_for_sm_90():
    """A launch compiles its kernel for the arguments that it is given, and runs nothing."""
    os.environ["TRITON_INTERPRET"] = "0"
    from types import SimpleNamespace

    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    _without_tuning()
    import fla.utils  # noqa: F401  # before there is a driver, of which it would ask more

    target, run = GPUTarget("cuda", 90, 32), JITFunction.run
    driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    )

    def compiling(self, *args, warmup, **kwargs):
        launches.append((self.__name__, run(self, *args, warmup=True, **kwargs).asm))

    JITFunction.run = compiling
