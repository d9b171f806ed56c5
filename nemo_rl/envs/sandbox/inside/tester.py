"""Running tests against a program that is in another process.

The tester never runs the model's code, and the program never sees the tests or the pipe for the verdict. So it gains
nothing by exiting, by printing, by patching builtins or by searching its memory.
"""

import __future__

import ast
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

from nemo_rl.envs.sandbox.inside import shared_state
from nemo_rl.envs.sandbox.inside.peer import FROM_PROGRAM, Peer
from nemo_rl.envs.sandbox.inside.usage import WORK_FOLDER
from nemo_rl.envs.sandbox.inside.values import PROGRAM_MODULE, TESTS_MODULE

PASSED = "passed"  # the verdict if all tests pass. Any other verdict starts with "failed: "
RUNNER = "_runner_"  # the name under which the tests' source finds its `_Runner`

_TESTS_FILE = "<tests>"
# The tests' `__file__`. Tests put its folder on `sys.path`, so it must be one that the program cannot write to.
_TESTS_PATH = "/tests/test_solution.py"
_LOAD = "_load_program_"
_SEED = "_seed_generator_"
_POSTPONED_ANNOTATIONS = __future__.annotations.compiler_flag
_MEMORY_HINT = " (if a large package such as torch does not load, or memory is short, raise env.code.memory_mb)"
_MAX_REASON_CHARACTERS = 500


def serve_program(code: str, connection: int) -> NoReturn:
    """Be the program's process. The code runs as a module, so its `if __name__ == "__main__"` block does not."""
    module = sys.modules[PROGRAM_MODULE] = types.ModuleType(PROGRAM_MODULE)

    def load(postpones_annotations: bool) -> None:
        exec(compile(code, "<program>", "exec", _POSTPONED_ANNOTATIONS if postpones_annotations else 0), vars(module))

    vars(module).update({_LOAD: load, _SEED: _seed, "__file__": f"{WORK_FOLDER}/{PROGRAM_MODULE}.py"})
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
    watcher = shared_state.Watcher() if any(word in plan["source"] for word in shared_state.WORDS) else None
    peer = Peer(connection, is_tester=True, give_up=fail, expected_errors=plan["expected_errors"], watcher=watcher)
    program = peer.program_module()
    try:
        # An annotation in the program may name a class that the tests have yet to define.
        getattr(program, _LOAD)(postpones_annotations=bool(plan["shared_classes"]))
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


class _ProgramNames(dict[str, Any]):
    """The program's global names, as a namespace for `eval`."""

    def __init__(self, program: Any) -> None:
        self._program = program

    def __missing__(self, name: str) -> Any:
        try:
            return getattr(self._program, name)
        except AttributeError:
            raise NameError(f"the program does not define {name}") from None


class _Builtins(dict[str, Any]):
    """The tests' builtins. Python looks here last, so a name that the tests do not define comes from the program."""

    def __init__(self, plan: dict[str, Any], program: Any) -> None:
        super().__init__(vars(builtins))
        self._program = program
        self._shared_classes = plan["shared_classes"]
        replaced = [name for name in plan["builtins_from_program"] if hasattr(program, name)]
        if plan["builtins_from_program"] and not replaced:
            raise NameError(f"the program does not define {' or '.join(plan['builtins_from_program'])}")
        for name in replaced:
            del self[name]
        self |= {name: import_module(module) for name, module in plan["modules"].items()}
        self["__build_class__"] = self._build_class

    def __missing__(self, name: str) -> Any:
        value = _ProgramNames(self._program)[name]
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
    namespace["__file__"] = _TESTS_PATH
    namespace[RUNNER] = _Runner(tests, program)
    for statement in ast.parse(plan["source"]).body:
        try:
            exec(compile(ast.Module([statement], []), _TESTS_FILE, "exec", _POSTPONED_ANNOTATIONS), namespace)
        except SystemExit as request:
            # If the tests themselves exit with success, those after this statement still have to run.
            if request.code or FROM_PROGRAM in getattr(request, "__notes__", ()):
                raise


class _Runner:
    """Does what pytest or unittest would do. `plan_tests` has added the calls of these methods to the tests' source.

    A function's `number` tells it from others of the same name.
    """

    def __init__(self, tests: types.ModuleType, program: Any) -> None:
        self._tests = tests
        self._program = program
        self._started: set[int] = set()
        self._is_set_up = False

    def note_start(self, number: int) -> None:
        """Each test function begins with this call, so that none runs again if the tests have called it."""
        self._started.add(number)

    def run_function(self, function: Callable[[], Any], number: int) -> None:
        if number not in self._started and not _is_skipped(function):
            self._set_up_module()
            _call_hook(self._tests, "setup_function", function)
            _finish(function())
            _call_hook(self._tests, "teardown_function", function)

    def run_check(self, check: Callable[[Any], Any], number: int, entry_point: str) -> None:
        if number not in self._started:
            # The function is the program's, even if a builtin or a function of the tests has its name.
            _finish(check(eval(entry_point, {}, _ProgramNames(self._program))))

    def run_class(self, test_class: type) -> None:
        if not _is_skipped(test_class):
            self._set_up_module()
            _run_class(test_class)

    def seed(self, function_name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Stands for a function such as `random.seed`, and calls it in both processes."""
        getattr(self._program, _SEED)(function_name, *args, **kwargs)
        return _seed(function_name, *args, **kwargs)

    def _set_up_module(self) -> None:
        if not self._is_set_up:
            self._is_set_up = True
            _call_hook(self._tests, "setup_module", self._tests)


def _seed(function_name: str, /, *args: Any, **kwargs: Any) -> Any:
    module, _, name = function_name.rpartition(".")
    return getattr(import_module(module), name)(*args, **kwargs)


def _is_skipped(test: Any) -> bool:
    """Whether a mark of pytest says that this test need not pass."""
    for mark in getattr(test, "pytestmark", ()):
        condition = mark.args[0] if mark.args else mark.kwargs.get("condition", True)
        if mark.name == "skip" or (mark.name in ("skipif", "xfail") and condition):
            return True
    return False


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
        names = unittest.defaultTestLoader.getTestCaseNames(test_class) or ["runTest"]
        methods = {name: getattr(test_class, name) for name in names if hasattr(test_class, name)}
        unittest.TestSuite(test_class(name) for name in methods if not _is_skipped(methods[name])).run(result)
        if errors:
            raise errors[0]
        if result.skipped and not successes:
            raise RuntimeError(f"all tests of {test_class.__name__} were skipped")
        return
    _call_hook(test_class, "setup_class", test_class)
    for name in dir(test_class):
        method = getattr(test_class, name)
        if name.startswith("test") and callable(method) and not _is_skipped(method):
            instance = test_class()
            _call_hook(instance, "setup_method", method)
            _finish(getattr(instance, name)())
            _call_hook(instance, "teardown_method", method)


def _call_hook(owner: Any, name: str, argument: Any) -> None:
    """Call a hook of pytest such as `setup_method`, if there is one. As in pytest, it need not take the argument."""
    hook = getattr(owner, name, None)
    if hook is None:
        return
    if import_module("inspect").signature(hook).parameters:
        hook(argument)
    else:
        hook()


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
    description = f"{type(error).__name__}: {message}" if message else type(error).__name__
    # A library that does not fit into the address space raises one of these, and never a subclass.
    may_lack_memory = type(error) in (MemoryError, ImportError, OSError)
    return f"{description:.200}{_MEMORY_HINT}" if may_lack_memory else description
