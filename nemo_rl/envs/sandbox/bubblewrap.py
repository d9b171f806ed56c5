"""The bubblewrap command that makes the sandbox: what it can see of this machine, and what to do if it cannot start."""

import os
import shutil
import site
import sys
from pathlib import Path

from nemo_rl.envs.sandbox.inside.seccomp import ARCHITECTURES
from nemo_rl.envs.sandbox.inside.usage import WORK_FOLDER
from nemo_rl.errors import UserError

_INSIDE_PACKAGE = "nemo_rl.envs.sandbox.inside"
# Programs and libraries. The rest of /usr and /etc is left out, because projects and secrets are kept there too.
_SYSTEM_PATHS = (
    *("/bin", "/lib", "/lib64", "/usr/bin", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/nix/store"),
    *("/usr/share/zoneinfo", "/etc/ld.so.cache", "/etc/alternatives"),
)
_VARIABLES = {
    "PATH": "/python/bin:/usr/bin:/bin",
    "LD_LIBRARY_PATH": "/python/lib",
    "PYTHONPATH": "/supervisor",
    "HOME": WORK_FOLDER,
    "LANG": "C.UTF-8",
    "PYTHONUTF8": "1",
    "PYTHONHASHSEED": "0",  # so that the order of a set is the same in each run
    "PYTHONDONTWRITEBYTECODE": "1",
    # Each thread of these libraries would reserve address space, which counts as memory.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",
}
_INSTALL = "Install it with `apt install bubblewrap`, `dnf install bubblewrap` or `conda install bubblewrap`."
_ALLOW_NAMESPACES = (
    "It needs bubblewrap 0.7 or later, Linux 5.5 or later, and permission to create user namespaces. In Docker, pass "
    "--security-opt seccomp=unconfined --security-opt apparmor=unconfined --security-opt systempaths=unconfined. On "
    "Ubuntu 23.10 and later, AppArmor forbids them: allow bwrap in a profile, or run `sudo sysctl "
    "kernel.apparmor_restrict_unprivileged_userns=0`. Elsewhere, check `sysctl user.max_user_namespaces`."
)


def package_folders() -> dict[str, str]:
    """Return the folders of this Python's installed packages, by their paths inside the sandbox."""
    folders = [folder for folder in site.getsitepackages() if os.path.isdir(folder)]
    return {f"/packages/{index}": folder for index, folder in enumerate(folders)}


def command(files_mb: int) -> list[str]:
    """Return the command that runs the supervisor in a new sandbox. Raises UserError if this machine can have none."""
    if sys.platform != "linux" or os.uname().machine not in ARCHITECTURES:
        raise UserError(
            "Running a model's code needs the sandbox bubblewrap, on Linux for x86-64 or ARM64. On macOS or Windows, "
            f"run the job in a Linux container or virtual machine that has it. {_INSTALL}"
        )
    bwrap = shutil.which("bwrap")
    if not bwrap:
        raise UserError(f"Running a model's code needs the sandbox bubblewrap, and bwrap is not on PATH. {_INSTALL}")

    arguments = [bwrap, "--unshare-all", "--unshare-user", "--uid", "65534", "--gid", "65534", "--cap-drop", "ALL"]
    arguments += ["--die-with-parent", "--new-session", "--as-pid-1", "--hostname", "sandbox"]
    for name, value in _VARIABLES.items():
        arguments += ["--setenv", name, value]
    for inside, outside in _visible_paths().items():
        arguments += ["--ro-bind-try", outside, inside]
        for hidden in _user_folders_within(outside):
            arguments += ["--tmpfs", f"{inside}/{hidden}", "--remount-ro", f"{inside}/{hidden}"]
    for device in ("/dev/null", "/dev/random", "/dev/urandom"):
        arguments += ["--dev-bind", device, device]
    links = {"shm": WORK_FOLDER, "fd": "/proc/self/fd", "stdin": "fd/0", "stdout": "fd/1", "stderr": "fd/2"}
    for name, target in links.items():
        arguments += ["--symlink", target, f"/dev/{name}"]
    arguments += ["--symlink", "python", "/python/bin/python3"]
    arguments += ["--size", str(files_mb << 20), "--tmpfs", WORK_FOLDER, "--chdir", WORK_FOLDER]
    arguments += ["--proc", "/proc", "--remount-ro", "/proc", "--remount-ro", "/"]
    # -P keeps the tester from importing what the program writes. -S skips .pth files, which name the user's folders.
    return [*arguments, "/python/bin/python", "-P", "-S", "-m", f"{_INSIDE_PACKAGE}.supervisor"]


def start_error(output: str) -> UserError:
    """Explain a sandbox that did not start, given what it printed."""
    last_line = (output.strip().splitlines() or ["it printed nothing"])[-1]
    return UserError(f"The sandbox bubblewrap does not start ({last_line:.300}). {_ALLOW_NAMESPACES}")


def _visible_paths() -> dict[str, str]:
    """Return what the sandbox can read, by its path in there.

    Python is often installed in the user's home or project. So only its program and libraries are shown, elsewhere.
    """
    return {
        **{path: path for path in _SYSTEM_PATHS},
        "/python/bin/python": os.path.realpath(getattr(sys, "_base_executable", sys.executable)),
        **{f"/python/{name}": f"{sys.base_prefix}/{name}" for name in ("lib", sys.platlibdir)},
        **package_folders(),
        f"/supervisor/{_INSIDE_PACKAGE.replace('.', '/')}": str(Path(__file__).with_name("inside")),
    }


def _user_folders_within(folder: str) -> list[Path]:
    """Return the home and the working folder, relative to `folder`, if they happen to be inside it."""
    root = Path(folder).resolve()
    candidates = {Path(os.path.realpath(path)) for path in (os.path.expanduser("~"), os.curdir)}
    inside = [path for path in candidates if root in path.parents and path.is_dir()]
    return [path.relative_to(root) for path in inside if not any(other in path.parents for other in inside)]
