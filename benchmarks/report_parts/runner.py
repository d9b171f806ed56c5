"""Running the parts one after another, each in a child process with a time limit."""

import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from nemo_rl.runtime.children import ChildDied, ChildProcess, ChildTimedOut
from report_parts.section import Context, Findings

type Status = Literal["passed", "FAILED", "skipped", "out of time", "interrupted", "not run"]


@dataclass(frozen=True)
class Part:
    name: str  # what `--only` calls it
    title: str
    function: str  # as "module:name". It is called with a `Section`, a `Context` and `arguments`
    seconds: float  # its time limit
    arguments: tuple[Any, ...] = ()
    why_skipped: str | None = None  # a reason not to start it


@dataclass(frozen=True)
class Outcome:
    part: Part
    status: Status = "not run"
    findings: Findings = field(default_factory=Findings)
    seconds: float = 0
    output: str = ""  # all that the part's process has printed


class _PartProcess(ChildProcess):
    @property
    def cause_of_death(self) -> str:
        status = self._process.returncode
        if status >= 0:
            return f"Its process exited with status {status}."
        hint = " The system may have run out of host memory." if -status == signal.SIGKILL else ""
        return f"Its process was ended by signal {-status} ({signal.strsignal(-status)}).{hint}"


def run_parts(
    parts: Sequence[Part], context: Context, seconds: float, on_change: Callable[[Sequence[Outcome]], None]
) -> list[Outcome]:
    """Run the parts in turn, until `seconds` have passed, Ctrl-C is pressed, or a part stops the later ones.

    `on_change` gets the outcomes of all parts, at the start and after each part.
    """
    end = time.monotonic() + seconds
    outcomes = [Outcome(part) for part in parts]
    on_change(outcomes)
    for index, part in enumerate(parts):
        outcome = run_part(part, context, seconds_left=end - time.monotonic())
        outcomes[index] = outcome
        on_change(outcomes)
        if outcome.status == "interrupted" or outcome.findings.stops_later_parts:
            break
        context = replace(context, figures={**context.figures, **outcome.findings.figures})
    return outcomes


def run_part(part: Part, context: Context, seconds_left: float) -> Outcome:
    """Run one part, for at most its own time limit and at most `seconds_left`."""
    if part.why_skipped:
        return Outcome(part, "skipped", Findings(why_skipped=part.why_skipped))
    if seconds_left <= 0:
        return Outcome(part, "out of time")

    start = time.monotonic()
    deadline = start + min(part.seconds, seconds_left)
    log = context.folder / "output.log"
    log.write_text("")
    findings = Findings()
    status: Status = "passed"
    with _PartProcess("report_parts.child", str(log)) as child:
        try:
            child.send((part, context, deadline))
            while not findings.is_final:
                findings = child.receive(max(deadline - time.monotonic(), 0))
        except ChildDied:
            findings.faults.append(child.cause_of_death)
        except ChildTimedOut:
            if part.seconds <= seconds_left:
                findings.faults.append(f"It did not finish within its limit of {part.seconds:.0f} seconds.")
            else:  # the part has had less than its due, so it may be sound
                status = "out of time"
        except KeyboardInterrupt:
            status = "interrupted"

    if findings.why_skipped:
        status = "skipped"
    if findings.faults and status != "interrupted":
        status = "FAILED"
    return Outcome(part, status, findings, time.monotonic() - start, log.read_text("utf-8", errors="replace"))
