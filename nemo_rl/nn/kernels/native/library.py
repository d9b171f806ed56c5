"""Compiling the C files of this folder for this machine's CPU, and calling their functions."""

import ctypes
import hashlib
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from nemo_rl.base.user_cache import user_cache_folder

# No flag may assume finite numbers, as -ffast-math does: a NaN has to reach the result.
FLAGS = ("-O2", "-march=native", "-fopenmp", "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math")

# A tensor is passed as the address of its first element, and a list as an array of doubles. A `c_int64` is read anew at
# each call of a bound function.
type Argument = Tensor | ctypes.c_int64 | int | float | list[float] | None


class CannotCompile(RuntimeError):
    """The kernels could not be built. The message is one line that says why."""


def call(name: str, *arguments: Argument) -> None:
    """Call a C function. Nothing checks that the tensors have the shapes, strides and dtypes that it assumes."""
    bind(name, *arguments)()


def bind(name: str, *arguments: Argument) -> Callable[[], object]:
    """Prepare a call of a C function, to be made many times. The caller must keep the tensors alive."""
    return partial(getattr(load(), name), *map(_to_c, arguments))


def require_shapes(shapes_fit: bool, *tensors: Tensor) -> None:
    """Raise unless the shapes fit. C would read past the end of a tensor where torch raises."""
    if not shapes_fit:
        raise ValueError(f"the kernel cannot take the shapes {[list(tensor.shape) for tensor in tensors]}")


def _to_c(argument: Argument) -> object:
    if isinstance(argument, Tensor):
        if not argument.is_cpu or argument.dtype not in (torch.float32, torch.int64):
            raise TypeError(f"the CPU kernels cannot take a tensor of {argument.dtype} on {argument.device}")
        return ctypes.c_void_p(argument.data_ptr())
    if isinstance(argument, list):
        return (ctypes.c_double * len(argument))(*argument)
    if isinstance(argument, int):
        return ctypes.c_int64(argument)
    if isinstance(argument, float):
        return ctypes.c_float(argument)
    return argument


def fault() -> str | None:
    """Load the kernels. Returns why that fails and what the user can do, or None if it works."""
    try:
        load()
    except (CannotCompile, OSError) as error:
        return f"{error}; install gcc or name it in CC, or set fused_kernels=false"
    return None


@cache
def load() -> ctypes.CDLL:
    """Load the kernels from the user's cache, into which the first call on a machine compiles them.

    Raises:
        CannotCompile: There is no C compiler that takes gcc's flags and extensions.
    """
    sources = sorted(Path(__file__).parent.glob("*.[ch]"))
    # The compiler's macros name its version and this CPU's instructions, so unlike machines may share a cache.
    macros = _run_compiler("-dM", "-E", "-x", "c", os.devnull)
    identity = [FLAGS, sorted(macros.splitlines()), [source.read_bytes() for source in sources]]
    name = hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
    cached = user_cache_folder() / "kernels" / f"{name}.so"
    with suppress(OSError):
        return ctypes.CDLL(str(cached))

    with suppress(OSError):  # the cache may be read-only
        cached.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cached.parent) as folder:  # other processes may be compiling too
            _compile(sources, folder).replace(cached)
        return ctypes.CDLL(str(cached))
    with tempfile.TemporaryDirectory() as folder:
        return ctypes.CDLL(str(_compile(sources, folder)))


def _compile(sources: list[Path], folder: str) -> Path:
    built = Path(folder, "kernels.so")
    c_files = [str(source) for source in sources if source.suffix == ".c"]
    _run_compiler("-shared", "-fPIC", *c_files, "-lm", "-o", str(built))
    return built


def _run_compiler(*arguments: str) -> str:
    compiler = os.environ.get("CC") or "gcc"
    try:
        finished = subprocess.run([*shlex.split(compiler), *FLAGS, *arguments], capture_output=True, text=True)
    except OSError as error:
        raise CannotCompile(f"the C compiler {compiler} cannot be run") from error
    if finished.returncode:
        errors = [line for line in finished.stderr.splitlines() if "error" in line]
        raise CannotCompile(
            errors[0] if errors else f"the C compiler {compiler} ended with status {finished.returncode}"
        )
    return finished.stdout
