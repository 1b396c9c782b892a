"""besra benchmark"""

import json
import re
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from besra.cli.options import ModelOptions
from besra.errors import Error
from besra.support.console import escape_unprintable, print_error, print_table, track_progress
from besra.support.timing import ROUND_COUNT

if TYPE_CHECKING:
    from besra.benchmark.job import BenchmarkReport, Measurement

_MAX_FAILURE_LENGTH = 300
_TASK_NOTES = {
    "network": "from input arrays to all output arrays, in host memory; no preprocessing or added NMS",
    "detect": "from the decoded image to boxes, with resizing and NMS; it skips work that no box needs",
}


def benchmark_model(
    model: Path,
    /,
    *,
    image: Path | None = None,
    int8: Annotated[Path | None, Parameter(name="--int8")] = None,
    precision: Annotated[list[Literal["fp32", "half", "int8"]] | None, Parameter(json_list=False)] = None,
    shape: Annotated[list[str] | None, Parameter(json_list=False)] = None,
    device: str = "cpu",
    threads: int | None = None,
    rounds: int = ROUND_COUNT,
    format: Literal["table", "json"] = "table",
    options: ModelOptions | None = None,
) -> None:
    """Time a model in each precision, beside ONNX Runtime and OpenVINO if installed, and compare the outputs.

    The exit status is 1 if besra fails, or agrees with none of them.

    Parameters
    ----------
    model
        Any supported network, with its second file as --config.
    image
        A typical input of a detector. With it, besra is also timed from frame to boxes.
    int8
        The model as `besra quantize` wrote it, to time in int8.
    precision
        Time besra only in this precision. Repeat the flag for several.
    shape
        The shape of an input that has dynamic axes, as NAME=1x128. Repeat the flag for several.
    device
        The device to run on, such as cpu, cuda or opencl.
    threads
        For every engine. By default one for each CPU that this process may use.
    rounds
        Each engine has one turn in each round. More rounds reduce the noise.
    format
        A table, or JSON for programs.
    """
    from besra.benchmark import job

    report = job.run_benchmark(
        model,
        (options or ModelOptions()).to_keywords(),
        int8_model=int8,
        image=image,
        shapes=dict(map(_parse_shape, shape or ())),
        precisions=precision or job.PRECISIONS,
        device=device,
        threads=threads,
        round_count=rounds,
        progress=partial(track_progress, title="Loading each engine"),
    )
    if format == "json":
        print(json.dumps(report._asdict() | {"measurements": list(map(asdict, report.measurements))}))
    else:
        _print_report(report, image)
    if not report.is_successful:
        print_error("besra failed on this model, or its outputs disagree with those of the other engines")
        sys.exit(1)


def _parse_shape(text: str) -> tuple[str, tuple[int, ...]]:
    if not (match := re.fullmatch(r"(.+)=([1-9]\d{0,9}(?:x[1-9]\d{0,9})*)", text)):
        raise Error(f"--shape must be an input's name and positive lengths, as in x=1x128, not {text!r}")
    return match[1], tuple(map(int, match[2].split("x")))


def _print_report(report: "BenchmarkReport", image: Path | None) -> None:
    shapes = ", ".join(f"{name} {'x'.join(map(str, shape))}" for name, shape in report.input_shapes.items())
    machine = f"{report.instruction_set}, {report.threads} thread{'s' * (report.threads > 1)}"
    print_table(
        [
            ("model", report.model),
            ("inputs", f"{shapes}, {f'from {image}' if image else 'synthetic'}"),
            ("cpu", machine),
        ],
        "<<",
    )
    print()
    rows = report.measurements
    header = "task", "precision", "engine", "device", "ms", "speed-up", "outputs"
    print_table([header, *map(_format_row, rows)], "<<<<>><")
    notes = [f"{task}: {note}." for task, note in _TASK_NOTES.items() if any(x.task == task for x in rows)]
    notes.append("ms: the median call of the best turn, after loading, compiling and a first call.")
    if any(x.engine != "besra" for x in rows):
        notes.append("speed-up: over the fastest peer that agrees and is at least as precise.")
    else:
        notes.append("No peer ran, so nothing checks besra's outputs; pip install onnxruntime or openvino.")
    notes += [
        f"{x.engine} {x.precision} failed: {x.failure[:_MAX_FAILURE_LENGTH]}" for x in rows if x.failure
    ]
    print("", *map(escape_unprintable, notes), sep="\n")


def _format_row(row: "Measurement") -> tuple[str, ...]:
    outputs = "failed" if row.failure else ""
    if row.reference and not row.failure:
        error = "other shapes, or NaN" if row.relative_error is None else f"error {row.relative_error:.1e}"
        outputs = f"{'agree' if row.agrees else 'DISAGREE'} with {row.reference} ({error})"
    milliseconds = f"{1e3 * row.seconds:.3f}" if row.seconds else ""
    speedup = f"{row.speedup:.2f}x" if row.speedup else ""
    return (
        row.task,
        row.precision,
        f"{row.engine} {row.version or ''}",
        row.device or "",
        milliseconds,
        speedup,
        outputs,
    )
