"""The connection between the tester and the program. Each side can use the objects that the other has handed it.

A message is one line of JSON. While a side waits for a reply, it serves the other side's requests, so callbacks work.
"""

import copy
import io
import json
import os
import sys
import threading
import types
from collections.abc import Callable, Collection
from contextlib import nullcontext, redirect_stdout, suppress
from typing import Any, NoReturn

from nemo_rl.envs.sandbox.inside import proxies, shared_state
from nemo_rl.envs.sandbox.inside.values import TESTS_MODULE, Codec

ROOT = 0  # the number of the program's module among its exported objects
FROM_PROGRAM = "raised by the program"  # the note on a SystemExit that is not the tests' own

_EXITED = "the program exited before the tests had ended"

# Through these, the program could reach the tester's variables.
_NEVER_LEAVE_THE_TESTER = (types.FrameType, types.TracebackType, types.CodeType, types.ModuleType)


def _plain_value(value: Any, base: str) -> Any:
    return "".join([value]) if base == "str" else proxies.PLAIN_BASES[base](value)


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "getattr": getattr,
    "setattr": setattr,
    "delattr": delattr,
    "hash": hash,
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "plain value": _plain_value,
}


class Peer:
    """One end of the connection.

    Args:
        descriptor: A connected socket.
        is_tester: Which end this is.
        give_up: Ends this process, given the reason. It is called when the other end is gone or makes no sense. An
            exception would not do, because a test could catch it.
        expected_errors: Which of `StopIteration` and `SystemExit` the tests name, and so may get from the program.
        watcher: Finds the changes to the tester's state that the program is to follow.
    """

    def __init__(
        self,
        descriptor: int,
        is_tester: bool,
        give_up: Callable[[str], NoReturn],
        expected_errors: Collection[str] = (),
        watcher: shared_state.Watcher | None = None,
    ) -> None:
        self.is_tester = is_tester
        self._give_up = give_up
        self._expected_errors = expected_errors
        self._process_id = os.getpid()
        self._watcher = watcher
        self._reader = open(descriptor, "rb")  # noqa: SIM115
        self._writer = open(descriptor, "wb", closefd=False)  # noqa: SIM115
        self._codec = Codec(is_tester, self._encode_object, self._decode_object)
        self._lock = threading.RLock()
        self._open_requests = 0
        self._event_loop: Any = None
        # This side's objects that the other side has proxies of:
        self._exported: list[Any] = []
        self._exported_numbers: dict[int, int] = {}  # by `id`
        # The proxies of the other side's objects:
        self._proxies: dict[int, Any] = {}  # by number
        self._proxy_numbers: dict[int, int] = {}  # by `id`
        self._hashes: dict[int, int | None] = {}  # by `id`

    def serve(self, module: types.ModuleType) -> NoReturn:
        """As the program: answer requests, the first of which are about `module`, until the process is ended."""
        self._export(module)
        while True:
            self._answer(*self._receive())

    def program_module(self) -> Any:
        """As the tester: return a proxy of the module that the program serves."""
        return self._adopt(ROOT, proxies.make_proxy(proxies.make_class(self, "module", [], [], None)))

    def request(self, operation: str, proxy: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Have the other side apply an operation to the object that `proxy` stands for."""
        with self._lock:
            unlinked = self._codec.unlink_unneeded() if self.is_tester and not self._open_requests else []
            wants_output = self.is_tester and sys.stdout is not sys.__stdout__  # a test captures what is printed
            state = self._watcher.changes() if self._watcher and operation == "__call__" else None
            self._open_requests += 1
            try:
                self._send(operation, [self._proxy_numbers[id(proxy)], wants_output, state, *args], kwargs, unlinked)
                while (message := self._receive())[0] not in ("return", "raise", "exit"):
                    self._answer(*message)
            finally:
                self._open_requests -= 1
        outcome, (value, output), _ = message
        if output:
            sys.stdout.write(output)
        if outcome == "exit":
            self._pass_on_exit(value)
        if outcome == "raise":
            self._pass_on_error(value, operation)
        return value

    def hash_of(self, proxy: Any) -> int:
        """A hash comes with its object, because no request can be made while a set of proxies is being decoded."""
        known = self._hashes.get(id(proxy))
        return self.request("hash", proxy) if known is None else known

    def _pass_on_exit(self, code: Any) -> NoReturn:
        if "SystemExit" not in self._expected_errors:
            self._give_up(_EXITED)
        request = SystemExit(code)
        request.add_note(FROM_PROGRAM)
        raise request

    def _pass_on_error(self, error: Any, operation: str) -> NoReturn:
        try:
            raise error
        except StopIteration:
            if self.is_tester and operation != "__next__" and "StopIteration" not in self._expected_errors:
                # It would end a test's loop over `map(function, cases)` as if no case were left.
                raise RuntimeError("the program raised StopIteration") from None
            raise

    def _answer(self, operation: str, values: list[Any], kwargs: dict[str, Any]) -> None:
        output = io.StringIO()
        try:
            number, wants_output, state, *args = values
            if state and not self.is_tester:
                shared_state.apply(state)
            with redirect_stdout(output) if wants_output else nullcontext():
                outcome, value = "return", self._apply(operation, self._exported[number], args, kwargs)
        except Exception as error:
            outcome, value = "raise", error
        except SystemExit as request:
            if self.is_tester or os.getpid() != self._process_id:  # a process that the program has forked just ends
                raise
            outcome, value = "exit", request.code
        self._send(outcome, [value, output.getvalue()], {}, [])

    def _apply(self, operation: str, target: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if self.is_tester:
            _check_program_may(operation, target, args)
        if operation in proxies.SPECIAL_METHODS:
            if not hasattr(type(target), operation):
                raise TypeError(f"{type(target).__name__!r} object has no {operation}")
            return getattr(type(target), operation)(target, *args, **kwargs)
        if operation == "await":
            import asyncio

            self._event_loop = self._event_loop or asyncio.new_event_loop()
            return self._event_loop.run_until_complete(target)
        return _OPERATIONS[operation](target, *args)

    def _send(self, kind: str, values: list[Any], kwargs: dict[str, Any], unlinked: list[int]) -> None:
        encode = self._codec.encode
        try:
            changes = self._codec.changes()
            encoded = [list(map(encode, values)), {name: encode(value) for name, value in kwargs.items()}]
            self._writer.write(json.dumps([kind, unlinked, changes, *encoded]).encode() + b"\n")
            self._writer.flush()
        except OSError:
            self._give_up(_EXITED)
        except Exception as error:
            self._give_up(f"a value cannot pass between the tests and the program ({type(error).__name__}: {error})")

    def _receive(self) -> tuple[str, list[Any], dict[str, Any]]:
        decode = self._codec.decode
        try:
            line = self._reader.readline()
            if not line:
                raise ConnectionError
            kind, unlinked, changes, values, kwargs = json.loads(line)
            for number in unlinked:
                self._codec.unlink(number)
            self._codec.apply_changes(changes)
            return kind, list(map(decode, values)), {name: decode(value) for name, value in kwargs.items()}
        except OSError:
            self._give_up(_EXITED)
        except Exception as error:
            self._give_up(f"the program sent what the tests cannot read ({type(error).__name__})")

    def _encode_object(self, value: Any) -> list[Any]:
        if id(value) in self._proxy_numbers:
            return ["yours", self._proxy_numbers[id(value)]]
        if id(value) in self._exported_numbers:
            return ["mine", self._exported_numbers[id(value)]]
        if self.is_tester and isinstance(value, _NEVER_LEAVE_THE_TESTER):
            return self._codec.encode(None)
        if isinstance(value, type):
            bases = list(map(self._codec.encode, value.__bases__))
            return ["class", self._export(value), value.__name__, bases, *proxies.describe_class(value)]
        if isinstance(value, types.CoroutineType) or type(value).__name__ == "async_generator_asend":
            return ["coroutine", self._export(value)]
        known_hash = None
        with suppress(Exception):
            known_hash = hash(value)
        return ["object", self._encode_object(type(value)), self._export(value), known_hash]

    def _decode_object(self, tag: str, *fields: Any) -> Any:
        match tag, fields:
            case "yours", [number]:
                return self._exported[number]
            case "mine", [number]:
                return self._proxies[number]
            case "class", [number, name, bases, methods, passes_for]:
                bases = list(map(self._codec.decode, bases))
                return self._adopt(number, proxies.make_class(self, name, bases, methods, passes_for))
            case "coroutine", [number]:
                return self._awaited(self._adopt(number, object()))
            case "object", [encoded_class, number, known_hash]:
                kind = self._decode_object(*encoded_class)
                if isinstance(kind, proxies.ProxyClass):
                    proxy = self._adopt(number, proxies.make_proxy(kind))
                    self._hashes[id(proxy)] = known_hash
                    return proxy
        raise ValueError(f"unknown tag {tag}")

    async def _awaited(self, handle: object) -> Any:
        return self.request("await", handle)

    def _export(self, value: Any) -> int:
        self._exported_numbers[id(value)] = len(self._exported)
        self._exported.append(value)
        return len(self._exported) - 1

    def _adopt[T](self, number: int, proxy: T) -> T:
        if number in self._proxies:
            raise ValueError("a number is used twice")
        self._proxies[number] = proxy
        self._proxy_numbers[id(proxy)] = number
        return proxy


def _check_program_may(operation: str, target: Any, args: list[Any]) -> None:
    """Keep the program from the tester's internals, such as the `__globals__` of a function that a test has passed."""
    is_class = isinstance(target, type)
    is_from_tests = (target if is_class else type(target)).__module__ == TESTS_MODULE
    if operation in ("getattr", "setattr", "delattr"):
        name = args[0]
        if type(name) is not str or (name.startswith("__" if is_from_tests else "_") and name != "__name__"):
            raise AttributeError("the tests do not share this attribute")
        may_read = is_from_tests or not is_class or name == "__name__"
        may_write = is_from_tests and not is_class
        if not (may_read if operation == "getattr" else may_write):
            raise AttributeError("the tests do not share this attribute")
    elif is_class and not is_from_tests:
        raise TypeError(f"the program cannot use the class {target.__name__} of the tests' process")
