"""Check and measure one GPU within eight minutes, and write a Markdown report that you can send to us.

uv run benchmarks/gpu_report.py [--output FILE] [--only PART ...] [--minutes 8] [--cpu]
PYTHONPATH=. python benchmarks/gpu_report.py    # outside the clone's environment

It checks the kernels, and trains a small model from scratch with SFT and GRPO. It measures training and decoding for
the shapes of Qwen3-0.6B and Qwen3-4B, and compares the results with `nemo-rl estimate`, and with TRL if that is
installed. All of it is in bfloat16, on the first visible GPU. It needs no Ray, no vLLM and no network. The models have
random weights, which take 9 GiB in the temporary folder while it runs.

Each part runs in a process of its own with a time limit, so a part that fails does not stop the others. The report is
rewritten after each part. Nothing is sent anywhere. The names of your user, host and folders are removed from the
report, but read it before you pass it on.

The exit status is 1 if a part failed, 3 if none failed but the time ran out, 130 after Ctrl-C, and otherwise 0.
"""

import argparse
import itertools
import os
import signal
import sys
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from report_parts import markdown
from report_parts.runner import Outcome, Part, run_parts
from report_parts.section import CPU_SIZES, GPU_SIZES, Context

from nemo_rl.base.streams import drop_unwritable_output

DEFAULT_MINUTES = 8
CLEAN_UP_SECONDS = 10  # of the time allowed, for ending the last part and removing the models
GROUPS = ("kernels", "learning", "training", "decoding", "estimate", "trl", "recurrent")
NEED_TRAINING = ("estimate", "trl")  # they compare their figures with those of the training part
DEFAULT_OUTPUT = Path("gpu_report.md")
LATER_REPORTS = Path("results")  # git ignores this folder, as it does `DEFAULT_OUTPUT`


def list_parts(on_gpu: bool) -> list[Part]:
    """All parts, with those that matter most first.

    The time limits are there to end a hang, and add up to more than the whole command may take.
    """
    shapes = (GPU_SIZES if on_gpu else CPU_SIZES).shapes
    no_recurrent = None if on_gpu else "A CPU runs recurrent layers in plain torch."
    parts = [
        Part("machine", "Machine", "report_parts.machine:describe", seconds=60),
        Part("kernels", "Kernels", "report_parts.kernels:check_kernels", seconds=120),
        Part("learning", "Learning", "report_parts.learning:learn", seconds=120),
    ]
    for shape in shapes:
        parts += [
            Part("training", f"Training {shape}", "report_parts.training:measure", seconds=150, arguments=(shape,)),
            Part("decoding", f"Decoding {shape}", "report_parts.decoding:measure", seconds=120, arguments=(shape,)),
        ]
    return [
        *parts,
        Part("estimate", "Memory estimates", "report_parts.estimates:compare", seconds=120),
        Part(
            "trl",
            f"TRL on {shapes[0]}",
            "report_parts.trl_speed:compare",
            seconds=120,
            arguments=(shapes[0],),
            why_skipped=None if find_spec("trl") else "TRL is not installed.",
        ),
        # These kernels tune themselves on first use, which may take minutes, and only hybrid models need them.
        Part(
            "recurrent",
            "Kernels of recurrent layers",
            "report_parts.kernels:check_recurrent",
            seconds=300,
            why_skipped=no_recurrent or (None if find_spec("fla") else "fla-core is not installed."),
        ),
    ]


def select_parts(only: Sequence[str], on_gpu: bool) -> list[Part]:
    """The parts that `--only` names, and those that they need."""
    names = {"machine", *only}
    if names.intersection(NEED_TRAINING):
        names.add("training")
    return [part for part in list_parts(on_gpu) if part.name in names]


def create_report_file(output: Path | None) -> Path:
    """Create an empty file at `output`, or else under the first default name that is free. Returns its path.

    Raises:
        FileExistsError: `output` exists.
        OSError: The file cannot be created.
    """
    path = output or DEFAULT_OUTPUT
    numbers = itertools.count(2)
    while True:
        try:
            path.touch(exist_ok=False)
            return path
        except FileExistsError:
            if output:
                raise
        LATER_REPORTS.mkdir(exist_ok=True)
        path = LATER_REPORTS / f"gpu_report_{next(numbers)}.md"


def set_environment(on_gpu: bool) -> None:
    """Set the variables that the parts inherit."""
    # With several GPUs in sight, TRL would train on all of them.
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    os.environ["CUDA_VISIBLE_DEVICES"] = first_gpu if on_gpu else ""
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):  # each part is a lone process
        os.environ.pop(name, None)
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", PYTHONUNBUFFERED="1")


def write_report(parts: Sequence[Part], on_gpu: bool, seconds: float, path: Path) -> int:
    """Run the parts, print a line for each, and keep the report at `path` up to date. Returns the exit status."""

    def on_change(outcomes: Sequence[Outcome]) -> None:
        path.write_text(markdown.render(outcomes, on_gpu), "utf-8")
        if finished := [outcome for outcome in outcomes if outcome.status != "not run"]:
            last = finished[-1]
            print(f"{last.part.title}: {markdown.result(last)}. {markdown.summary(last)}", flush=True)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        outcomes = run_parts(parts, Context(on_gpu, Path(folder)), seconds, on_change)
    print(f"{markdown.verdict(outcomes)} The report is in {path}.")
    for outcome in outcomes:
        if outcome.findings.stops_later_parts:
            print(markdown.summary(outcome))
    statuses = {outcome.status for outcome in outcomes}
    if "interrupted" in statuses:
        return 130
    if "FAILED" in statuses:
        return 1
    return 3 if "out of time" in statuses else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--output",
        type=Path,
        help=f"a new file for the report (default: {DEFAULT_OUTPUT}, or else a free name in {LATER_REPORTS}/)",
    )
    parser.add_argument(
        "--only", nargs="+", choices=GROUPS, default=GROUPS, help="the parts to run; estimate and trl add training"
    )
    parser.add_argument(
        "--minutes",
        type=float,
        default=DEFAULT_MINUTES,
        help=f"the time in all, including {CLEAN_UP_SECONDS} seconds kept for cleaning up (default: %(default)s)",
    )
    parser.add_argument("--cpu", action="store_true", help="run on the CPU with tiny shapes, to test this command")
    arguments = parser.parse_args()
    seconds = 60 * arguments.minutes - CLEAN_UP_SECONDS
    if not seconds > 0:
        parser.error(f"--minutes must give more than the {CLEAN_UP_SECONDS} seconds that are kept for cleaning up")
    try:
        path = create_report_file(arguments.output)
    except FileExistsError as error:
        parser.error(f"{error.filename} already exists. Name a new file with --output.")
    except OSError as error:
        parser.error(f"cannot write {error.filename} ({error.strerror})")

    on_gpu = not arguments.cpu
    set_environment(on_gpu)
    drop_unwritable_output()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # like Ctrl-C, it then removes the models
    return write_report(select_parts(arguments.only, on_gpu), on_gpu, seconds, path)


if __name__ == "__main__":
    sys.exit(main())
