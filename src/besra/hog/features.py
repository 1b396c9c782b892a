"""HOG descriptors of an image's blocks and of its windows."""

import math
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from besra.errors import Error, require
from besra.graph import FLOAT, Array
from besra.hog.model import Model, as_size_pair
from besra.hog.scan_plan import BORDER_MODES, ScanPlan, ScanRegions
from besra.hog.scanner import Border, Scanner, check_result_size, get_scanner
from besra.hog.stages import OutputKind
from besra.media.frames import Frame, ImageLike, as_frame
from besra.ops.arrays import allocate_result, as_integer, as_pixel_coordinates

_STAGES: tuple[OutputKind, ...] = ("gradients", "cells", "blocks")


def describe(
    image: ImageLike,
    model: Model,
    border: str | None = None,
    border_value: int = 0,
    *,
    stage: Literal["gradients", "cells", "blocks"] = "blocks",
    color: str = "bgr",
    device: str = "cpu",
    threads: int | None = None,
) -> Array:
    """Return the normalized blocks, as [block rows, block columns, n].

    `stage="cells"` returns the histograms before normalization, and `stage="gradients"` each pixel's
    magnitude and orientation. `border` defines the pixels outside the image.
    """
    require(stage in _STAGES, f"stage must be one of {', '.join(_STAGES)}, not {stage!r}")
    scanner = get_scanner((model,), stage, resolve_border(model, border, border_value), device, threads)
    frame = load_frame(model, image, color)
    plan, _ = scanner.plan_pyramid(frame.layout, (1,), (0, 0))
    grid = scanner.grids[0]
    columns, rows = plan.result_counts[0].T  # per strip
    results = scanner.run(frame, plan).reshape(rows.sum(), columns[0], grid.value_count)
    if stage == "gradients" or model.flavour == "acl":
        return results
    # A window stride finer than the block stride adds blocks between those of the image.
    x_step, y_step = np.floor_divide(model.block_stride, grid.step)
    return np.ascontiguousarray(results[::y_step, ::x_step])


def windows(
    image: ImageLike,
    model: Model,
    border: str | None = None,
    border_value: int = 0,
    *,
    padding: Any = (0, 0),
    corners: ArrayLike | None = None,
    color: str = "bgr",
    device: str = "cpu",
    threads: int | None = None,
) -> Array:
    """Return each window's descriptor in the order of the weights, as [rows, columns, model.length].

    With `corners`, a list of (x, y), return [window, model.length] for the windows with these origins.
    """
    scanner = get_window_scanner(model, resolve_border(model, border, border_value), device, threads)
    frame = load_frame(model, image, color)
    if corners is None:
        plan, _ = scanner.plan_pyramid(frame.layout, (1,), align_padding(model, padding), split=False)
        return _gather_windows(scanner, frame, plan)[0]
    corners = as_pixel_coordinates(corners, "corners", 2)
    return describe_windows_at(scanner, frame, corners, np.broadcast_to(frame.layout.size, corners.shape))


def get_window_scanner(model: Model, border: Border, device: str, threads: int | None) -> Scanner:
    """Return a scanner that outputs blocks in the order of the model's weights."""
    output: OutputKind = "blocks_by_column" if model.flavour == "opencv" else "blocks"
    return get_scanner((model,), output, border, device, threads)


def describe_windows_at(scanner: Scanner, frame: Frame, corners: Array, level_sizes: Array) -> Array:
    """Return [window, length] for the windows at `corners` in the pyramid levels of `level_sizes`."""
    (model,) = scanner.models
    if not len(corners):
        return np.empty((0, model.length), FLOAT)
    size = np.broadcast_to(model.window, corners.shape)
    plan = scanner.plan_regions(frame.layout, ScanRegions(level_sizes, corners, size, size))
    return _gather_windows(scanner, frame, plan).reshape(len(corners), model.length)


def _gather_windows(scanner: Scanner, frame: Frame, plan: ScanPlan) -> Array:
    """Return [region, window row, window column, length] for regions that all have the same size."""
    (model,), (grid,) = scanner.models, scanner.grids
    sides = zip(plan.regions.size[0].tolist(), model.window, model.window_stride, strict=True)
    x_count, y_count = (max(0, (side - window) // stride + 1) for side, window, stride in sides)
    shape = len(plan.records), y_count, x_count, model.length
    check_result_size(math.prod(shape))
    blocks = scanner.run(frame, plan)
    if x_count * y_count == 1 and len(blocks) == math.prod(shape) and grid.step == model.block_stride:
        return blocks.reshape(shape)

    # Each axis is a length and a stride in blocks.
    columns, rows = plan.result_counts[0, 0].tolist()
    is_by_column = model.flavour == "opencv"
    grid_strides = np.array([rows, 1] if is_by_column else [1, columns])
    window_x, window_y = zip((x_count, y_count), grid_strides * model.window_stride // grid.step, strict=True)
    block_x, block_y = zip(model.blocks, grid_strides * model.block_stride // grid.step, strict=True)
    block_axes = [block_x, block_y] if is_by_column else [block_y, block_x]
    axes = [(len(plan.records), rows * columns), window_y, window_x, *block_axes]
    lengths = (*(length for length, _ in axes), grid.value_count)
    strides = (*(step * grid.value_count * FLOAT.itemsize for _, step in axes), FLOAT.itemsize)
    result = allocate_result(shape, FLOAT)
    result.reshape(lengths)[...] = np.lib.stride_tricks.as_strided(blocks, lengths, strides)
    return result


def load_frame(model: Model, image: ImageLike, color: str, device: str = "cpu") -> Frame:
    return as_frame(image, color, "bgr" if model.flavour == "opencv" else "gray", device)


def resolve_border(model: Model, mode: str | None, value: int) -> Border:
    require(isinstance(model, Model), f"model must be a besra.hog.Model, not {type(model).__name__}")
    mode = mode or ("mirror" if model.flavour == "opencv" else "replicate")
    if mode not in BORDER_MODES:
        raise Error(f"border must be one of {', '.join(BORDER_MODES)}, not {mode!r}")
    if not 0 <= as_integer(value, "border_value") <= 255:
        raise Error(f"border_value must be from 0 to 255, not {value}")
    return Border(mode, int(value))


def align_padding(model: Model, padding: Any) -> tuple[int, int]:
    """Round `padding` up to a multiple of the block step, so that it does not shift windows and blocks."""
    x, y = as_size_pair("padding", padding, low=0)
    x_step, y_step = map(math.gcd, model.block_stride, model.window_stride)
    return x + -x % x_step, y + -y % y_step
