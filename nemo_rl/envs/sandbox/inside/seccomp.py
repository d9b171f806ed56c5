"""The filter on a program's system calls.

It has two jobs. It makes each new process or thread wait for the supervisor's consent, which limits their number also
for root, whom RLIMIT_NPROC exempts. And it closes the ways to hold memory that the supervisor could not see.
"""

import ctypes
import errno
import fcntl
import os
import struct
from contextlib import suppress

# For each machine: the kernel's name for its calling convention, and its column in the tables below.
ARCHITECTURES = {"x86_64": (0xC000003E, 0), "aarch64": (0xC00000B7, 1)}

type _Numbers = dict[str, tuple[int | None, int | None]]

_CHECKED: _Numbers = {
    "clone": (56, 220),
    "fork": (57, None),
    "vfork": (58, None),
    "mmap": (9, 222),
    "socket": (41, 198),
    "prlimit64": (302, 261),
    "seccomp": (317, 277),
}
_REFUSED: _Numbers = {
    # Memory that belongs to no process
    "memfd_create": (319, 279),
    "shmget": (29, 194),
    "msgget": (68, 186),
    "semget": (64, 190),
    "mq_open": (240, 180),
    "vmsplice": (278, 75),
    # The user's keys, and the kernel's log
    "keyctl": (250, 219),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "syslog": (103, 116),
    # Reaching into the supervisor or the tester, or slowing them down
    "ptrace": (101, 117),
    "process_vm_readv": (310, 270),
    "process_vm_writev": (311, 271),
    "setpriority": (141, 140),
    "sched_setscheduler": (144, 119),
    "sched_setattr": (314, 274),
    "sched_setaffinity": (203, 122),
    # New privileges, and large parts of the kernel that no program needs
    "unshare": (272, 97),
    "setns": (308, 268),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
}
# Root owns the host's /dev/null, and could change its permissions. These calls succeed, and do nothing.
_IGNORED: _Numbers = {
    "chmod": (90, None),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "setxattr": (188, 5),
    "lsetxattr": (189, 6),
    "fsetxattr": (190, 7),
}
# Calls from this number on, such as io_uring and clone3, seem not to exist. The C library then uses the older ones.
_FIRST_RECENT_CALL = 424

# From linux/filter.h, linux/seccomp.h, linux/prctl.h and linux/sched.h.
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER_OFFSET, _ARCHITECTURE_OFFSET, _ARGUMENTS_OFFSET = 0, 4, 16
_ALLOW, _ASK_SUPERVISOR, _FAIL_WITH, _KILL = 0x7FFF0000, 0x7FC00000, 0x00050000, 0x80000000
_SET_MODE_FILTER, _NEW_LISTENER, _CONTINUE = 1, 8, 1
_RECEIVE_REQUEST, _SEND_RESPONSE = 0xC0502100, 0xC0182101
_REQUEST = struct.Struct("QIIiIQ6Q")  # id, pid, flags, call number, architecture, address, arguments
_PR_SET_DUMPABLE = 4
_PIDFD_OPEN = 434  # on both architectures
_CLONE_THREAD, _CLONE_NEWUSER = 0x10000, 0x10000000
_MAP_SHARED_ANONYMOUS = 0x21
_AF_UNIX = 1
_ALL_BITS = 0xFFFFFFFF

_libc = ctypes.CDLL(None, use_errno=True)


def set_inspectable(is_inspectable: bool) -> None:
    """Say whether other processes may read this one's memory and open files through /proc. Children inherit it."""
    if _libc.prctl(_PR_SET_DUMPABLE, ctypes.c_ulong(is_inspectable), 0, 0, 0):
        raise OSError(ctypes.get_errno(), "prctl failed")


def pidfd_open(pid: int) -> int:
    """Like `os.pidfd_open`, which conda-forge's Python lacks."""
    descriptor: int = _libc.syscall(_PIDFD_OPEN, pid, 0)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "pidfd_open failed")
    return descriptor


def install_filter() -> int:
    """Filter the calls of this process and its descendants. Return the descriptor on which their requests arrive."""
    instructions = _instructions()
    code = ctypes.create_string_buffer(b"".join(instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    listener = _libc.syscall(_number("seccomp"), _SET_MODE_FILTER, _NEW_LISTENER, program)
    if listener < 0:
        raise OSError(f"the kernel refused a seccomp filter with a listener: {os.strerror(ctypes.get_errno())}")
    return listener


def receive_request(listener: int) -> tuple[int, bool] | None:
    """Return the id of a request to start a task, and whether that is a thread. None if it has been withdrawn."""
    buffer = bytearray(_REQUEST.size)
    try:
        fcntl.ioctl(listener, _RECEIVE_REQUEST, buffer)
    except (FileNotFoundError, InterruptedError):
        return None
    request_id, _, _, number, _, _, flags, *_ = _REQUEST.unpack(buffer)
    return request_id, number == _number("clone") and bool(flags & _CLONE_THREAD)


def grant(listener: int, request_id: int) -> None:
    with suppress(FileNotFoundError):  # a signal has interrupted the caller
        fcntl.ioctl(listener, _SEND_RESPONSE, struct.pack("QqiI", request_id, 0, 0, _CONTINUE))


def _number(name: str) -> int | None:
    _, column = ARCHITECTURES[os.uname().machine]
    return (_CHECKED | _REFUSED | _IGNORED)[name][column]


def _instructions() -> list[bytes]:
    """Assemble the filter, as a classic BPF program."""
    refuse = _FAIL_WITH | errno.EPERM
    rules = {
        "clone": _by_argument(0, _CLONE_NEWUSER, equals=0, then=_ASK_SUPERVISOR, otherwise=refuse),
        "fork": [_instruction(_RETURN, _ASK_SUPERVISOR)],
        "vfork": [_instruction(_RETURN, _ASK_SUPERVISOR)],
        # Shared anonymous memory stays allocated while any one page of it is mapped.
        "mmap": _by_argument(3, _MAP_SHARED_ANONYMOUS, equals=_MAP_SHARED_ANONYMOUS, then=refuse, otherwise=_ALLOW),
        # A network namespace does not confine every family: AF_VSOCK reaches the host of a virtual machine.
        "socket": _by_argument(0, _ALL_BITS, equals=_AF_UNIX, then=_ALLOW, otherwise=refuse),
        "prlimit64": _by_argument(0, _ALL_BITS, equals=0, then=_ALLOW, otherwise=refuse),  # 0 is the caller itself
        **{name: [_instruction(_RETURN, refuse)] for name in _REFUSED},
        **{name: [_instruction(_RETURN, _FAIL_WITH | 0)] for name in _IGNORED},
    }
    architecture, _ = ARCHITECTURES[os.uname().machine]
    instructions = [
        _instruction(_LOAD, _ARCHITECTURE_OFFSET),
        _instruction(_IF_EQUAL, architecture, skip_if_true=1),
        _instruction(_RETURN, _KILL),
        _instruction(_LOAD, _NUMBER_OFFSET),
        _instruction(_IF_AT_LEAST, _FIRST_RECENT_CALL, skip_if_false=1),
        _instruction(_RETURN, _FAIL_WITH | errno.ENOSYS),
    ]
    for name, rule in rules.items():
        number = _number(name)
        if number is not None:
            instructions += [_instruction(_IF_EQUAL, number, skip_if_false=len(rule)), *rule]
    return [*instructions, _instruction(_RETURN, _ALLOW)]


def _by_argument(index: int, mask: int, equals: int, then: int, otherwise: int) -> list[bytes]:
    """Return a rule that decides by some bits of one of the call's arguments."""
    return [
        _instruction(_LOAD, _ARGUMENTS_OFFSET + 8 * index),
        _instruction(_AND, mask),
        _instruction(_IF_EQUAL, equals, skip_if_false=1),
        _instruction(_RETURN, then),
        _instruction(_RETURN, otherwise),
    ]


def _instruction(operation: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", operation, skip_if_true, skip_if_false, value)
