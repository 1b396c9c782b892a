"""The order of the GEMMs of a Winograd tile's points, and the slots that they read and write."""

import math
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from besra.graph import Array
from besra.kernels.cpu.winograd import PointGemm
from besra.kernels.cpu.winograd_transforms import WinogradScheme, build_transforms


class PointSchedule(NamedTuple):
    weight_transform: Array
    """G for both axes, without duplicates: [matrix, stored tap, tap of the window]."""
    gemms: list[PointGemm]
    """With indices of slots, matrices and taps in place of their offsets."""
    group_size: int
    point_slots: Array
    sum_slots: Array

    @property
    def slot_count(self) -> int:
        return len(self.gemms) + self.group_size


@cache
def count_matrices(scheme: WinogradScheme) -> int:
    """Return the number of points with distinct weights."""
    return len(np.unique(build_transforms(scheme).weights, axis=0))


@cache
def schedule_points(
    y_scheme: WinogradScheme, x_scheme: WinogradScheme, is_lazy: bool, has_groups: bool
) -> PointSchedule:
    """Make the GEMMs with equal weights consecutive.

    With `is_lazy`, those are a row of points. Otherwise they come from a dilation, or a single tap: a 3x3
    kernel at stride 2 has only 36 distinct matrices for its 81 points. With `has_groups`, runs of GEMMs with
    equal weights execute together, so their slots become free only after the last.
    """
    y_transforms, x_transforms = build_transforms(y_scheme), build_transforms(x_scheme)
    x_weights = np.eye(x_scheme.kernel_size)[None] if is_lazy else x_transforms.weights[:, None]
    weights = np.kron(y_transforms.weights[:, None], x_weights)
    distinct, matrices = np.unique(weights, axis=0, return_inverse=True)
    matrices = matrices.repeat(x_scheme.point_count if is_lazy else 1)
    group_size = math.gcd(*np.bincount(matrices)) if has_groups else 1
    order = matrices.argsort(kind="stable")

    points = list(product(y_transforms.sum_indices, enumerate(x_transforms.sum_indices)))
    point_slots, sum_slots = order.argsort() + group_size, dict[tuple[int, int], int]()
    free_slots, gemms = list(range(group_size)), []
    for group in order.reshape(-1, group_size):
        for point in group:
            sum_y, (x, sum_x) = points[point]
            if not (accumulates := (sum_y, sum_x) in sum_slots):
                sum_slots[sum_y, sum_x] = free_slots.pop()
            slots = point_slots[point], sum_slots[sum_y, sum_x]
            taps, root = x_transforms.taps[x], np.float32(x_transforms.roots[x]).view(np.int32)
            gemms.append(PointGemm(*slots, accumulates, matrices[point], taps.start, taps.step, root))
        free_slots += point_slots[group].tolist()
    sorted_slots = np.array([sum_slots[key] for key in sorted(sum_slots)])
    return PointSchedule(distinct, gemms, group_size, point_slots, sorted_slots)
