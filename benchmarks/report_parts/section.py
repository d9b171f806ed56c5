"""What a part is given, and how it reports its findings."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Sizes:
    """How much work the measurements do."""

    shapes: tuple[str, ...]  # names in `worker.SHAPES`, from small to large
    step_tokens: int  # the tokens of an optimizer step
    longest: int  # the most tokens in a training sequence
    microbatch_tokens: int  # the token budget of a microbatch, where memory allows it
    timed_steps: int
    decoding_batches: tuple[int, ...]  # how many sequences are decoded at once, in rising order
    prompt_tokens: int
    new_tokens: int


GPU_SIZES = Sizes(
    shapes=("qwen3-0.6b", "qwen3-4b"),
    step_tokens=65_536,
    longest=2048,
    microbatch_tokens=16_384,
    timed_steps=3,
    decoding_batches=(1, 8, 64, 256),
    prompt_tokens=128,
    new_tokens=128,
)
CPU_SIZES = Sizes(
    shapes=("tiny",),
    step_tokens=512,
    longest=64,
    microbatch_tokens=256,
    timed_steps=1,
    decoding_batches=(1, 8),
    prompt_tokens=16,
    new_tokens=16,
)


@dataclass(frozen=True)
class Context:
    """What every part is given."""

    on_gpu: bool
    folder: Path  # a temporary folder, which all parts share
    figures: Mapping[str, Any] = field(default_factory=dict)  # what earlier parts have passed to `Section.record`

    @property
    def sizes(self) -> Sizes:
        return GPU_SIZES if self.on_gpu else CPU_SIZES


class Skipped(Exception):
    """A part raises this if it cannot run on this machine, for a reason that is no fault. The message is the reason."""


@dataclass
class Findings:
    """What a part has found so far."""

    lines: list[str] = field(default_factory=list)  # of Markdown
    summary: str = ""  # a few words for the table at the top of the report
    faults: list[str] = field(default_factory=list)  # the part has failed if there is any
    figures: dict[str, Any] = field(default_factory=dict)
    why_skipped: str | None = None
    stops_later_parts: bool = False
    is_final: bool = False


class Section:
    """A part's section of the report. Every change is passed to `send` at once, so that a crash loses nothing."""

    def __init__(self, send: Callable[[Findings], None]) -> None:
        self.findings = Findings()
        self._send = send

    def paragraph(self, text: str) -> None:
        self._add("", text)

    def table(self, *headings: str) -> None:
        """Start a table, to which `row` adds."""
        self._add("", table_row(*headings), table_row(*["---"] * len(headings)))

    def row(self, *cells: object) -> None:
        self._add(table_row(*cells))

    def summarise(self, summary: str) -> None:
        self.findings.summary = summary
        self._send(self.findings)

    def fail(self, fault: str) -> None:
        """Mark the part as failed. It goes on running."""
        self.findings.faults.append(fault)
        self._send(self.findings)

    def fail_and_stop_later_parts(self, fault: str) -> None:
        """Mark the part as failed, with a fault that leaves no later part anything to do."""
        self.findings.stops_later_parts = True
        self.fail(fault)

    def record(self, name: str, value: Any) -> None:
        """Put a value into the `Context.figures` of later parts. Loading it from a pickle must not import torch."""
        self.findings.figures[name] = value
        self._send(self.findings)

    def _add(self, *lines: str) -> None:
        self.findings.lines += lines
        self._send(self.findings)


def table_row(*cells: object) -> str:
    """One line of a Markdown table. A cell may quote an error, with any characters."""
    texts = [" ".join(str(cell).split()).replace("|", "\\|") for cell in cells]
    return f"| {' | '.join(texts)} |"
