"""Runs a benchmark: loads the model into each engine, checks the outputs, and times interleaved turns."""

import importlib.util
import math
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from besra.benchmark import engines
from besra.benchmark.agreement import TOLERANCES, measure_error
from besra.benchmark.engines import EngineRequest, Tensors
from besra.benchmark.inputs import create_frames, create_inputs
from besra.benchmark.worker import EngineWorker
from besra.detect.detector import build_recipe_overrides
from besra.detect.graph_builder import DetectorGraphBuilder
from besra.devices import open_device
from besra.errors import Error, error_context, require
from besra.export.models import export_network, resolve_input_shapes
from besra.formats import detect_format
from besra.graph import Graph, Shape
from besra.graph.passes.quantization import is_quantized
from besra.media.frames import as_frame
from besra.network.model_source import ModelSource
from besra.support.timing import ROUND_COUNT, interleave_turns
from besra.support.validation import require_positive_int

PRECISIONS = tuple(TOLERANCES)
"""From the most to the least precise."""


@dataclass(eq=False)
class Measurement:
    task: str
    """Either "network", from input to output tensors, or "detect", from a decoded frame to boxes."""
    precision: str
    engine: str
    version: str | None = None
    device: str | None = None
    seconds: float | None = None
    speedup: float | None = None
    """For besra, the time of the fastest peer that agrees and is at least as precise, over `seconds`."""
    reference: str | None = None
    """The engine whose outputs for the same file are closest to these, if there is another."""
    relative_error: float | None = None
    agrees: bool | None = None
    failure: str | None = None

    @property
    def key(self) -> tuple[str, str]:
        """Identifies it among the measurements of its engine."""
        return self.task, self.precision


class BenchmarkReport(NamedTuple):
    model: str
    instruction_set: str
    threads: int
    input_shapes: Mapping[str, Shape]
    measurements: list[Measurement]

    @property
    def is_successful(self) -> bool:
        """A peer's failure or disagreement is reported, but only besra's counts."""
        return not any(x.failure or x.agrees is False for x in self.measurements if x.engine == "besra")


class _Variant(NamedTuple):
    """A model's files in one precision."""

    precision: str
    path: Path
    config: Path | None
    source: ModelSource


def run_benchmark(
    model: Path,
    options: Mapping[str, Any],
    *,
    int8_model: Path | None = None,
    image: Path | None = None,
    shapes: Mapping[str, Shape] | None = None,
    precisions: Collection[str] = PRECISIONS,
    device: str = "cpu",
    threads: int | None = None,
    round_count: int = ROUND_COUNT,
    progress: Callable[[list[Any]], Iterable[Any]] = iter,
) -> BenchmarkReport:
    """`options` has the `config`, `recipe`, `labels`, `size` and `iou` of `Detector`."""
    require_positive_int("--rounds", round_count)
    cpu, source = open_device(threads=threads), ModelSource(model, options["config"])
    original = _Variant("fp32", model, options["config"], source)
    variants = _list_variants(original, int8_model, device, precisions)
    frames = create_frames(as_frame(image, "bgr", "bgr").as_bgr() if image else None)
    with error_context(source.name):
        builder = _identify_detector(source, options, is_required=bool(image))
        size = builder.recipe.size if builder else options["size"]
        try:
            input_shapes = resolve_input_shapes(source.graph, size, shapes or {})
        except Error as error:
            raise Error(f"{error}; any input's shape can be set as --shape NAME=1x128") from None
        tensors = create_inputs(source.graph, input_shapes, builder, frames)
    inputs: dict[str, list[Any]] = {"network": tensors, "detect": frames}
    loaders = {
        ("network", name): load for name, load in engines.PEERS.items() if importlib.util.find_spec(name)
    }
    loaders["network", "besra"] = engines.load_network
    if image:
        loaders["detect", "besra"] = engines.load_detector

    def create_request(row: Measurement, variant: _Variant) -> EngineRequest:
        path = variant.path if row.engine == "besra" else get_onnx_path(variant.source)
        keywords = {**(options if row.task == "detect" else {}), "config": variant.config}
        precision = "half" if variant.precision == "half" else "fp32"  # int8 comes with the file
        return EngineRequest(path, keywords, input_shapes, device, precision, cpu.threads)

    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        get_onnx_path = cache(partial(_convert_to_onnx, shapes=input_shapes, directory=directory))
        workers = {name: stack.enter_context(closing(EngineWorker(name))) for name in {x for _, x in loaders}}
        outputs: dict[ModelSource, dict[Measurement, Tensors]] = {x.source: {} for x in variants}
        rows = []
        for variant, (task, name) in progress(list(product(variants, loaders))):
            if name == "besra" and variant.precision not in precisions:
                continue
            row = Measurement(task, variant.precision, name)
            with _record_failure(row):
                request = create_request(row, variant)
                if not (
                    warm_up := workers[name].load_engine(row.key, loaders[task, name], request, inputs[task])
                ):
                    continue
                row.version, row.device = warm_up.version, warm_up.device
                if task == "network":
                    outputs[variant.source][row] = warm_up.outputs
            rows.append(row)
        turns = {row: partial(_take_turn, workers[row.engine], row) for row in rows}
        for row, seconds in interleave_turns(turns, round_count).items():
            row.seconds = None if row.failure else seconds
    for model_source, by_row in outputs.items():
        _compare_outputs(by_row, model_source.graph)
    _compute_speedups(rows)
    rows.sort(key=lambda row: row.task == "detect")
    return BenchmarkReport(source.name, cpu.target.name, cpu.threads, input_shapes, rows)


def _list_variants(
    model: _Variant, int8_model: Path | None, device: str, precisions: Collection[str]
) -> list[_Variant]:
    """Return the variants in `precisions`, and the more precise ones, which the peers may run faster."""
    target, name, variants = open_device(device).target, model.source.name, [model]
    if is_quantized(model.source.graph):
        require(not int8_model, f"{name} is already quantized; omit --int8")
        variants = [model._replace(precision="int8")]
    elif target.is_gpu or target.native_16bit_type:
        variants.append(model._replace(precision="half"))
    if int8_model:
        source = ModelSource(int8_model)
        require(is_quantized(source.graph), f"{int8_model} is not quantized; write it with `besra quantize`")
        variants.append(_Variant("int8", int8_model, None, source))
    selected = [x for x in variants if x.precision in precisions]
    remedy = "change --precision, or pass a quantized file as --int8"
    require(selected, f"{name} runs here only in {' or '.join(x.precision for x in variants)}; {remedy}")
    return variants[: variants.index(selected[-1]) + 1]


def _identify_detector(
    source: ModelSource, options: Mapping[str, Any], is_required: bool
) -> DetectorGraphBuilder | None:
    """Return None for a network that is no detector, unless an option applies only to detectors."""
    overrides = build_recipe_overrides(*(options[key] for key in ("recipe", "labels", "size", "iou")))
    try:
        return DetectorGraphBuilder(source.graph, overrides)
    except Error:
        if is_required or replace(overrides, size=None).to_dict():
            raise
        return None


def _convert_to_onnx(source: ModelSource, shapes: Mapping[str, Shape], directory: Path) -> Path:
    """Return the user's own file if it is ONNX, and otherwise an export in `directory`."""
    if detect_format(source.files) == "onnx":
        return source.files[0].path
    content = export_network(source.graph, source.graph.specialise(shapes), None).SerializeToString()
    (path := directory / f"{id(source)}.onnx").write_bytes(content)
    return path


@contextmanager
def _record_failure(row: Measurement) -> Iterator[None]:
    try:
        yield
    except Error as error:
        row.failure = str(error)


def _compare_outputs(outputs: Mapping[Measurement, Tensors], graph: Graph) -> None:
    """Compare each engine's outputs for one file with the closest of the other engines', so one may be wrong.

    Half precision is no reference. Without another engine, it is compared with the same engine's fp32.
    """
    for row, actual in outputs.items():
        candidates = [x for x in outputs if x is not row and x.precision != "half"]
        candidates = [x for x in candidates if x.engine != row.engine] or candidates
        if errors := {x: measure_error(graph, outputs[x], actual, row.precision) for x in candidates}:
            reference, error = min(errors.items(), key=lambda item: item[1])
            row.reference, row.agrees = (
                f"{reference.engine} {reference.precision}",
                error <= TOLERANCES[row.precision],
            )
            row.relative_error = error if math.isfinite(error) else None


def _take_turn(worker: EngineWorker, row: Measurement) -> float:
    if not row.failure:
        with _record_failure(row):
            return worker.take_turn(row.key)
    return math.inf


def _compute_speedups(rows: list[Measurement]) -> None:
    times = {x: x.seconds for x in rows if x.seconds and x.task == "network" and x.agrees is not False}
    for row, seconds in times.items():
        comparable = PRECISIONS[: PRECISIONS.index(row.precision) + 1]
        peer_times = [times[x] for x in times if x.engine != "besra" and x.precision in comparable]
        if peer_times and row.engine == "besra":
            row.speedup = min(peer_times) / seconds
