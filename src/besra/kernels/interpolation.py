"""Nearest-neighbor and bilinear interpolation of feature maps, from precomputed index and weight tables."""

from collections.abc import Callable
from dataclasses import dataclass

from besra.jit import F32Ptr, I32Ptr, Pointer, Value, fma, i64
from besra.kernels.feature_map import FeatureMap


@dataclass(frozen=True)
class InterpolationTable:
    """For each output coordinate along one axis: two source coordinates, and the weight of `high`."""

    low: I32Ptr
    high: I32Ptr
    weight: F32Ptr


def lerp(low: Value, high: Value, weight: Value) -> Value:
    return fma(high - low, weight, low)


def create_row_sampler(
    source: FeatureMap,
    block: Value,
    y: Value,
    rows: InterpolationTable,
    columns: InterpolationTable,
    linear: bool,
) -> Callable[[Value], Value]:
    """Return a function from x to the output pixel (x, y) of channel block `block`."""
    upper, lower = (source.get_row(block, table[y].to(i64)) for table in (rows.low, rows.high))
    lanes, weight = source.lanes, rows.weight[y]

    def sample_x(row: Pointer, x: Value) -> Value:
        low = row.load(columns.low[x].to(i64) * lanes, lanes)
        if not linear:
            return low
        return lerp(low, row.load(columns.high[x].to(i64) * lanes, lanes), columns.weight[x])

    return lambda x: lerp(sample_x(upper, x), sample_x(lower, x), weight) if linear else sample_x(upper, x)
