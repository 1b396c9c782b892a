"""Quantizes a detector to int8, from its files and calibration images to the output file."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from besra.detect.detector import Detector, build_recipe_overrides
from besra.detect.graph_builder import DetectorGraphBuilder
from besra.detect.label_files import find_names_files
from besra.detect.recipe import Recipe
from besra.errors import error_context, require
from besra.export.models import write_model
from besra.export.producer import check_replaceable_model
from besra.graph import Graph
from besra.graph.passes.quantization import is_quantized
from besra.media.frames import as_frame
from besra.media.sources import list_images
from besra.network.model_source import ModelSource
from besra.ops.arrays import as_number
from besra.quantization import DEFAULT_TOLERANCE
from besra.quantization.calibration import Calibrator
from besra.quantization.qdq import find_quantizable_layers, fold_weights, insert_qdq
from besra.quantization.report import QuantizationReport, build_report
from besra.quantization.selection import estimate_savings, select_layers
from besra.support.files import LoadedFile, PathName, as_path, write_atomically
from besra.support.outputs import check_output
from besra.support.timing import time_interleaved
from besra.support.validation import is_nonstring_iterable

_MAX_IMAGES = 256
_TURN_SECONDS = 0.03
_UNLIMITED = 2**31  # as max_detections: the report compares every box


def quantize(
    model: PathName | Graph,
    config: PathName | None = None,
    *,
    images: PathName | Iterable[PathName],
    output: PathName,
    tolerance: float = DEFAULT_TOLERANCE,
    recipe: Recipe | PathName | None = None,
    labels: Any = None,
    size: Any = None,
    iou: float | None = None,
    threads: int | None = None,
    progress: Callable[[list[Any]], Iterable[Any]] = iter,
) -> QuantizationReport:
    """Write the model with as many layers in int8 as `tolerance` allows.

    `images` is a directory or a list of representative files. `tolerance` is the permitted relative change
    in the predictions. `progress` wraps a list with an item for each step that the search may need.
    """
    tolerance = as_number(tolerance, "tolerance")
    require(tolerance > 0, f"tolerance must be above 0, not {tolerance}")
    paths = list(map(as_path, images)) if is_nonstring_iterable(images) else list_images(as_path(images))
    require(paths, f"{images}: there are no images to calibrate on")
    paths = paths[:: math.ceil(len(paths) / _MAX_IMAGES)]
    output = as_path(output)
    require(output.suffix.lower() == ".onnx", f"{output}: the output's name must end in .onnx")
    source = ModelSource(model, config)
    check_output(output, [*(file.path for file in source.files), recipe, labels])
    overrides = build_recipe_overrides(recipe, labels, size, iou)
    with error_context(source.name):
        require(not is_quantized(source.graph), "the model is already quantized; pass the float original")
        builder = DetectorGraphBuilder(source.graph, overrides)
    frames = (as_frame(path, "bgr", builder.recipe.color or "bgr") for path in paths)
    calibrator = Calibrator(builder, frames, threads)
    check_replaceable_model(output)
    with error_context(source.name):
        ranges = calibrator.measure_ranges()
        layers = [x for x in find_quantizable_layers(calibrator.graph) if x.name in ranges]
        savings = {x.name: slots for x in layers if (slots := estimate_savings(x)) > 0}

        def measure_error(names: Iterable[str]) -> float:
            return calibrator.measure_error({name: ranges[name] for name in names})

        selected = select_layers(savings, measure_error, tolerance * tolerance, progress)

    def quantize_graph(static_graph: Graph) -> Graph:
        return insert_qdq(fold_weights(static_graph), {name: ranges[name] for name in selected})

    names_files = find_names_files(source.files)
    content = write_model(source, overrides, names_files, transform=quantize_graph).SerializeToString()
    before, after = (
        Detector(version, recipe=overrides, max_detections=_UNLIMITED, threads=threads)
        for version in (source.graph, LoadedFile(output, content))
    )
    pairs = [(before(path), after(path)) for path in paths]
    speedup = _measure_speedup(before, after, paths[0])
    write_atomically(output, content)
    return build_report(pairs, selected, [x for x in savings if x not in selected], speedup)


def _measure_speedup(before: Detector, after: Detector, image: Path) -> float:
    """Return the ratio of the two detectors' times from the decoded `image` to boxes."""
    frame = as_frame(image, "bgr", "bgr").as_bgr()
    times = time_interleaved({x: partial(x, frame) for x in (before, after)}, seconds=_TURN_SECONDS)
    return times[before] / times[after]
