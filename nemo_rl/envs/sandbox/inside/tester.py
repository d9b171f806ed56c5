"""Running tests against a program that is in another process.

The tester never runs the model's code, and the program never sees the tests or the pipe for the verdict. So it gains
nothing by exiting, by printing, by patching builtins or by searching its memory.
"""

import builtins
import json
import os
import random
import site
import sys
import traceback
import types
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any, NoReturn

from nemo_rl.envs.sandbox.inside.peer import Peer
from nemo_rl.envs.sandbox.inside.values import PROGRAM_MODULE, TESTS_MODULE

PASSED = "passed"  # the verdict if all tests pass. Any other verdict starts with "failed: "

_TESTS_FILE = "<tests>"
_LOAD = "_load_program_"
_MAX_REASON_CHARACTERS = 500


def serve_program(code: str, connection: int) -> NoReturn:
    """Be the program's process. The code runs as a module, so its `if __name__ == "__main__"` block does not."""
    module = sys.modules[PROGRAM_MODULE] = types.ModuleType(PROGRAM_MODULE)

    def load() -> None:
        exec(compile(code, "<program>", "exec"), vars(module))

    setattr(module, _LOAD, load)
    site.setquit()
    random.seed(0)
    Peer(connection, is_tester=False, give_up=lambda _: os._exit(1)).serve(module)


def run_tests(tests_file: int, connection: int, verdict_pipe: int) -> NoReturn:
    """Be the tester's process. `tests_file` has the fields of a `TestPlan`, and a `seed`."""

    def end(verdict: str) -> NoReturn:
        os.write(verdict_pipe, verdict[:_MAX_REASON_CHARACTERS].encode(errors="replace"))
        os._exit(0)

    def fail(reason: str) -> NoReturn:
        end(f"failed: {reason}")

    with open(tests_file) as file:
        plan = json.load(file)
    random.seed(plan["seed"])
    program = Peer(connection, is_tester=True, give_up=fail).program_module()
    try:
        getattr(program, _LOAD)()
    except BaseException as error:
        fail(f"the program raised {_describe(error)}")
    try:
        _run(plan, program)
    except BaseException as error:
        lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if _is_in_tests(frame)]
        statement = plan["source"].split("\n")[lines[-1] - 1].strip() if lines else "the tests"
        fail(
            f"{statement:.300}" if type(error) is AssertionError and lines else f"{statement:.300}: {_describe(error)}"
        )
    end(PASSED)


class _Builtins(dict[str, Any]):
    """The tests' builtins. Python looks here last, so a name that the tests do not define comes from the program."""

    def __init__(self, plan: dict[str, Any], program: Any) -> None:
        super().__init__(vars(builtins))
        self._program = program
        self._shared_classes = plan["shared_classes"]
        for name in plan["builtins_from_program"]:
            if hasattr(program, name):
                del self[name]
        self |= {name: import_module(module) for name, module in plan["modules"].items()}
        self["__build_class__"] = self._build_class

    def __missing__(self, name: str) -> Any:
        try:
            value = getattr(self._program, name)
        except AttributeError:
            raise NameError(f"the program does not define {name}") from None
        if callable(value):  # a variable is fetched anew each time, because the program may change it
            self[name] = value
        return value

    def _build_class(self, body: Callable[[], None], name: str, *args: Any, **kwargs: Any) -> type:
        """Let the program use a class of the tests, such as a `ListNode`, as it could if both were in one file."""
        built = builtins.__build_class__(body, name, *args, **kwargs)
        if name in self._shared_classes:
            setattr(self._program, name, built)
        return built


def _run(plan: dict[str, Any], program: Any) -> None:
    importable = sys.modules[PROGRAM_MODULE] = types.ModuleType(PROGRAM_MODULE)
    vars(importable).update(__getattr__=lambda name: getattr(program, name), __all__=[])
    tests = sys.modules[TESTS_MODULE] = types.ModuleType(TESTS_MODULE)
    namespace = vars(tests)
    site.setquit()
    namespace["__builtins__"] = _Builtins(plan, program)
    try:
        exec(compile(plan["source"], _TESTS_FILE, "exec"), namespace)
    except SystemExit as request:  # which only the tests' own code can raise here
        if request.code:
            raise
    for call in plan["calls"]:
        _finish(eval(call, namespace))
    for name in plan["test_classes"]:
        _run_class(namespace[name])


def _run_class(test_class: type) -> None:
    """Run the test methods of a class in the style of unittest or of pytest. Raises the first failure."""
    unittest = sys.modules.get("unittest")
    if unittest and issubclass(test_class, unittest.TestCase):
        errors = []
        successes: list[object] = []

        def record(test: object, error: Any) -> None:
            if error:
                errors.append(error[1])

        result = unittest.TestResult()
        result.addError = result.addFailure = record
        result.addSuccess = successes.append
        result.addSubTest = lambda test, _, error: record(test, error)
        unittest.defaultTestLoader.loadTestsFromTestCase(test_class).run(result)
        if errors:
            raise errors[0]
        if result.skipped and not successes:
            raise RuntimeError(f"all tests of {test_class.__name__} were skipped")
        return
    _call_if_defined(test_class, "setup_class")
    for name in dir(test_class):
        method = getattr(test_class, name)
        if name.startswith("test") and callable(method):
            instance = test_class()
            _call_if_defined(instance, "setup_method", method)
            _finish(getattr(instance, name)())
            _call_if_defined(instance, "teardown_method", method)


def _call_if_defined(owner: Any, name: str, optional_argument: Any = None) -> None:
    if method := getattr(owner, name, None):
        method(*[optional_argument][: method.__code__.co_argcount - 1])


def _finish(result: Any) -> None:
    """Run a test that is `async` or a generator, of which the call alone runs nothing."""
    if type(result) is types.CoroutineType:
        import_module("asyncio").run(result)
    elif type(result) is types.GeneratorType:
        list(result)


def _is_in_tests(frame: types.FrameType) -> bool:
    return frame.f_code.co_filename == _TESTS_FILE


def _describe(error: BaseException) -> str:
    message = ""
    with suppress(Exception):
        message = str(error)
    return f"{type(error).__name__}: {message}" if message else type(error).__name__
