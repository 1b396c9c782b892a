"""The matrices of Winograd convolution F(m, r), which computes m outputs of an r-tap filter g on pixels d.

Along one axis, the outputs are A^T ((G g) * (B^T d)). Each row of G evaluates the filter as a polynomial at
an interpolation point. F(4x4, 3x3) has 36 points, against 144 direct multiplications.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from besra.graph import Array
from besra.jit import Value, fma

# By point count: the nonnegative roots, which minimize `WinogradScheme.error_gain`. Their negatives, which
# share subexpressions with them, and infinity are the other points.
_ROOTS = {
    3: (1,),
    4: (0, 1),
    5: (0.4375, 1.25),
    6: (0, 0.6875, 1.4375),
    7: (0.3125, 0.875, 1.625),
    8: (0, 0.5625, 1, 1.8125),
    9: (0.25, 0.6875, 1.125, 1.9375),
}
_MAX_POINT_COUNT = 16  # a transform keeps a row of a tile in registers


class WinogradScheme(NamedTuple):
    """F(m, r) along one axis, with m = tile_size and r = kernel_size."""

    tile_size: int
    kernel_size: int
    stride: int
    dilation: int = 1

    @property
    def point_count(self) -> int:
        """The length of a transformed tile, which equals that of an input tile."""
        return 1 + self.dilation * (self.kernel_size - 1) + self.stride * (self.tile_size - 1)

    @property
    def phase_tap_count(self) -> int:
        """The largest number of taps that one point's weight depends on."""
        return math.ceil(self.kernel_size / self.stride)

    @property
    def sum_count(self) -> int:
        """The length of a tile before the output transform."""
        return self.tile_size + self.dilation * (self.phase_tap_count - 1)

    @property
    def is_supported(self) -> bool:
        m, r, stride, dilation = self
        has_phases = stride <= r if dilation == 1 else stride == 1 and m > dilation and m % dilation == 0
        return (
            has_phases and self.point_count <= _MAX_POINT_COUNT and self.sum_count // dilation <= max(_ROOTS)
        )

    @property
    def error_gain(self) -> float:
        """The rounding error of the least accurate output, relative to that of direct convolution."""
        return _compute_error_gain(self)


class WinogradTransforms(NamedTuple):
    inputs: Array
    """B^T: [point, pixel]"""
    roots: Array
    """[point]: G's row has the powers of this, in the columns `taps`."""
    taps: list[range]
    sum_indices: list[int]
    """[point]: the sum to which its product is added."""
    outputs: Array
    """A: [sum, output]"""

    @property
    def weights(self) -> Array:
        """G: [point, tap]"""
        matrix = np.zeros((len(self.taps), 1 + max(map(max, self.taps))))
        for row, root, taps in zip(matrix, self.roots, self.taps, strict=True):
            row[taps] = root ** np.arange(len(taps))
        return matrix


@cache
def build_transforms(scheme: WinogradScheme) -> WinogradTransforms:
    """Decompose a strided or dilated convolution into a plain one for each phase (polyphase form).

    A dilation divides the outputs among the phases. A stride divides the taps, and its phases add their
    products before a common output transform. A phase that lacks the last tap has no point at infinity.
    """
    m, r, stride, dilation = scheme
    all_roots, phase_inputs, phase_outputs = _build_toom_cook(m // dilation, scheme.phase_tap_count)
    inputs, outputs = np.zeros((scheme.point_count,) * 2), np.kron(phase_outputs, np.eye(dilation))
    roots, taps, sum_indices = [], [], []
    for point in range(scheme.point_count):
        index, phase = divmod(point, period := stride * dilation)
        inputs[point, phase::period] = phase_inputs[index, : len(inputs[phase::period])]
        phase_taps, is_infinity = range(phase % stride, r, stride), index == len(all_roots)
        roots.append(0 if is_infinity else all_roots[index])
        taps.append(phase_taps[::-1] if is_infinity else phase_taps)
        sum_indices.append(index * dilation + phase % dilation)
    return WinogradTransforms(inputs, np.array(roots, float), taps, sum_indices, outputs)


def _build_toom_cook(m: int, r: int) -> tuple[Array, Array, Array]:
    """Return the finite points, B^T and A. The Lagrange denominators are in A, so that G needs no scale."""
    if r == 1:
        return np.zeros(m), np.eye(m), np.eye(m)
    roots = np.array([*_ROOTS[m + r - 1], *(-root for root in _ROOTS[m + r - 1] if root)], float)
    others = [np.delete(roots, index) for index in range(len(roots))]
    inputs = np.array([*(np.append(polyfromroots(rest), 0) for rest in others), polyfromroots(roots)])
    outputs = np.vander(roots, m, increasing=True) / np.prod(roots[:, None] - others, axis=1, keepdims=True)
    return roots, inputs.round(12), np.vstack([outputs, np.eye(m)[-1]])


@cache
def _compute_error_gain(scheme: WinogradScheme) -> float:
    transforms = build_transforms(scheme)
    variances = (transforms.inputs**2).sum(1) * (transforms.weights**2).sum(1)
    return math.sqrt((variances @ transforms.outputs[transforms.sum_indices] ** 2).max() / scheme.kernel_size)


def transform_pixels(scheme: WinogradScheme, pixels: Sequence[Value]) -> list[Value]:
    """Emit the product of B^T and `pixels`."""
    butterflies, remainder = _factor_butterflies(build_transforms(scheme).inputs)
    # Dividing each row by one of its coefficients saves a multiplication, as the butterflies are then FMAs.
    scales = np.array([row[row != 0][-1] for row in remainder])
    return _apply_matrix(butterflies * scales, _apply_matrix(remainder / scales[:, None], pixels))


def transform_sums(scheme: WinogradScheme, sums: Sequence[Value]) -> list[Value]:
    """Emit the product of A^T and `sums`."""
    butterflies, remainder = _factor_butterflies(build_transforms(scheme).outputs)
    return _apply_matrix(remainder.T, _apply_matrix(butterflies.T, sums))


def _factor_butterflies(matrix: Array) -> tuple[Array, Array]:
    """Return two sparser factors: rows of `matrix` that differ only in signs become a sum and difference."""
    butterflies = np.eye(len(matrix))
    for i, j in zip(*np.triu_indices(len(matrix), 1), strict=True):
        if abs(abs(matrix[i]) - abs(matrix[j])).max() < 1e-9:
            butterflies[np.ix_((i, j), (i, j))] = (1, 1), (1, -1)
    return butterflies, np.linalg.solve(butterflies, matrix).round(12)


def _apply_matrix(matrix: Array, values: Sequence[Value]) -> list[Value]:
    results = []
    for row in matrix.tolist():
        terms = [(c, x) for c, x in zip(row, values, strict=True) if c]
        (first, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
        total = total if first == 1 else total * first
        for c, x in rest:
            total = total + x if c == 1 else total - x if c == -1 else fma(x, c, total)
        results.append(total)
    return results
