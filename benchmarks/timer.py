"""The one timer, with the command line and the tables that every benchmark shares.

A time is the wall clock around about 15 ms of back-to-back calls, synchronised at both ends: the median of 7 such
blocks, after warm-up, in microseconds a call. Forward runs under ``no_grad``. Forward+backward is
``torch.autograd.grad`` with a ready gradient and without autograd's thread, which adds an erratic 0.3 to 3 ms in a
virtual machine. A benchmark is a few sections, each a function that adds rows to a table::

    def targets(bench: Bench) -> None:
        '''The first line of the docstring is the table's title.'''
        if bench.wants("relu"):
            x = torch.randn(1000, device=bench.device)
            bench.compare("relu", torch.relu, lambda x: x.clamp(min=0), [x], Recorded(floor=(1, 2), target=(9, 30)))

    main(__doc__, [targets])
"""

from __future__ import annotations

import argparse
import json
import platform
import re
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

BLOCK_SECONDS = 0.015
BLOCKS = 7
SLOW_SECONDS = 0.05  # a call that takes longer is steady enough to need only three blocks

Times = tuple[float, ...]  # microseconds: forward, then forward+backward if there is a gradient
Op = Callable[..., Any]  # returns a tensor, or a tuple whose first entry is the one to differentiate


class Measured(NamedTuple):
    times: Times
    peak_mb: float | None  # results, gradients and scratch space; known on CUDA only


class Recorded(NamedTuple):
    """Figures for one H100 80GB HBM3 with torch 2.11 and CUDA 13, which are quoted and not measured in this run."""

    original: Times = ()
    best_other: Times = ()
    floor: Times = ()
    target: Times = ()


def time_call(call: Callable[[], object], device: torch.device, block_seconds: float = BLOCK_SECONDS) -> float:
    """Microseconds a call."""

    def seconds_each(calls: int) -> float:
        _synchronize(device)
        start = time.perf_counter()
        for _ in range(calls):
            call()
        _synchronize(device)
        return (time.perf_counter() - start) / calls

    estimate = seconds_each(1)
    if estimate < SLOW_SECONDS or device.type == "cuda":  # there the first call also loads the kernels
        estimate = seconds_each(1)
    if estimate < block_seconds / 3:
        estimate = seconds_each(round(block_seconds / 3 / estimate))
    calls = max(1, round(block_seconds / estimate))
    return 1e6 * statistics.median(seconds_each(calls) for _ in range(BLOCKS if estimate < SLOW_SECONDS else 3))


def peak_megabytes(call: Callable[[], object], device: torch.device) -> float | None:
    """The most GPU memory that one call holds at once, beyond what was in use before it."""
    if device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    call()
    return (torch.cuda.max_memory_allocated(device) - before) / 1e6


def measure(op: Op, inputs: Sequence[Tensor], device: torch.device, block_seconds: float = BLOCK_SECONDS) -> Measured:
    """Times ``op(*inputs)``, then that with the gradients of `inputs`. With no inputs there is no backward."""

    def forward() -> Any:
        return op(*inputs)

    with torch.no_grad():
        forward_time = time_call(forward, device, block_seconds)
        if not inputs:
            return Measured((forward_time,), peak_megabytes(forward, device))
        gradient = torch.randn_like(_first(forward()))
    leaves = [each.detach().requires_grad_() for each in inputs]
    # A module's parameters are differentiated as well, since training does.
    wanted = [*leaves, *op.parameters()] if isinstance(op, torch.nn.Module) else leaves

    def both() -> object:
        return torch.autograd.grad(_first(op(*leaves)), wanted, gradient)

    with torch.autograd.set_multithreading_enabled(False):
        return Measured((forward_time, time_call(both, device, block_seconds)), peak_megabytes(both, device))


def _first(result: Any) -> Tensor:
    return result[0] if isinstance(result, tuple) else result


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@dataclass
class Bench:
    """The options of a run, and the rows of the table being filled."""

    device: torch.device
    data: Path | None = None  # the folder of real scans
    cases: str = ""
    baselines: bool = True
    rows: list[dict[str, Any]] = field(default_factory=list)

    def wants(self, *cases: str) -> bool:
        """Whether any of these cases was asked for. Ask before building their inputs."""
        return any(re.search(self.cases, case) for case in cases)

    def compare(
        self,
        case: str,
        ours: Op,
        baseline: Op,
        inputs: Sequence[Tensor] = (),
        recorded: Recorded | None = None,
        *,
        wanted_speedup: float | None = None,
        block_seconds: float = BLOCK_SECONDS,
    ) -> None:
        """Adds a row for our op beside a plain-PyTorch one. `inputs` are as for `measure`."""
        if not self.wants(case):
            return
        mine = measure(ours, inputs, self.device, block_seconds)
        row: dict[str, Any] = {"case": case, "ours": mine.times}
        theirs = measure(baseline, inputs, self.device, block_seconds) if self.baselines else None
        if theirs:
            row |= {"PyTorch": theirs.times, "speed-up": _ratios(theirs.times, mine.times), "wanted": wanted_speedup}
        if recorded:
            row |= {"target": recorded.target, "floor": recorded.floor}
            row |= {"original": recorded.original, "best other": recorded.best_other}
        self.rows.append(row | {"peak MB": mine.peak_mb, "PyTorch MB": theirs and theirs.peak_mb})

    def grow(self, case: str, build: Callable[[int], tuple[Op, Sequence[Tensor]]], size: int) -> None:
        """Adds a row for the op and inputs of ``build(size)`` beside those at a tenth of that size."""
        if not self.wants(case):
            return
        small, large = (measure(*build(each), self.device, BLOCK_SECONDS / 3) for each in (size // 10, size))
        row: dict[str, Any] = {"case": case, "size": size, "at a tenth": small.times, "at full size": large.times}
        row["time ratio"] = _ratios(large.times, small.times)
        if small.peak_mb and large.peak_mb:
            row |= {"peak MB": large.peak_mb, "memory ratio": large.peak_mb / small.peak_mb}
        self.rows.append(row)


Section = Callable[[Bench], None]


def _ratios(above: Times, below: Times) -> tuple[float, ...]:
    return tuple(a / b for a, b in zip(above, below, strict=True))


def _text(value: object) -> str:
    if isinstance(value, tuple):
        return " / ".join(map(_text, value))
    if isinstance(value, float):
        return f"{value:.{0 if value >= 20 else 1 if value >= 2 else 2}f}"
    return "" if value is None else str(value)


def format_table(rows: Sequence[dict[str, Any]]) -> str:
    """A Markdown table, without the columns that no row fills."""
    names = dict.fromkeys(name for row in rows for name in row)
    columns = [[name, *(_text(row.get(name)) for row in rows)] for name in names]
    columns = [column for column in columns if any(column[1:])]
    for place, column in enumerate(columns):
        width = max(map(len, column))
        column[:] = [cell.rjust(width) if place else cell.ljust(width) for cell in column]
        column.insert(1, "-" * width)
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads"


def main(description: str | None, gpu: Sequence[Section], cpu: Sequence[Section] = ()) -> None:
    """Runs a benchmark file. `gpu` and `cpu` are the sections that each device runs unless others are named."""
    sections = {section.__name__: section for section in [*gpu, *cpu]}
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="real scans (default: generated look-alikes)")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--sections", nargs="+", choices=list(sections), help="default: those that suit the device")
    parser.add_argument("--cases", default="", metavar="REGEX", help="only the rows whose name matches")
    parser.add_argument("--no-baselines", action="store_true", help="time our ops only")
    parser.add_argument("--threads", type=int, default=2, help="CPU threads (default: 2)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    options = parser.parse_args()
    if options.data and not options.data.is_dir():
        parser.error(f"--data {options.data} is not a folder")
    if not re.fullmatch(r"cpu|cuda(:\d+)?", options.device):
        parser.error(f"--device is {options.device!r}, expected cpu, cuda or cuda:N")
    device = torch.device(options.device)
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU: pass --device cpu")

    torch.set_num_threads(options.threads)
    report = {
        "device": device_name(device),
        "torch": torch.__version__,
        "inputs": "real" if options.data else "generated",
    }
    print("{device}; torch {torch}; {inputs} inputs".format_map(report))
    print("Microseconds a call, forward / forward+backward. Target, floor, original and best other are for an H100.")
    defaults = cpu if cpu and device.type == "cpu" else gpu
    tables = {}
    for name in options.sections or [section.__name__ for section in defaults]:
        torch.manual_seed(0)
        bench = Bench(device, options.data, options.cases, not options.no_baselines)
        try:
            sections[name](bench)
        finally:  # an interrupted run still shows what it measured
            if bench.rows:
                tables[name] = bench.rows
                title = (sections[name].__doc__ or "").partition("\n")[0]
                print(f"\n{name}: {title}\n{format_table(bench.rows)}", flush=True)
                if options.json:
                    options.json.write_text(json.dumps({**report, "sections": tables}, indent=1) + "\n")
    if not tables:
        print(f"\nNo case matches {options.cases!r}.")
