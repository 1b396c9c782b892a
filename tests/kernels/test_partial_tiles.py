"""A partial tile stores its last pixel repeatedly. Another thread may read it, so the values must agree."""

from itertools import count

import numpy as np

from besra.devices import Cpu
from besra.graph import FLOAT
from besra.jit import F32Ptr, Int, kernel
from besra.kernels.cpu.packed_gemm import GemmOutput
from besra.kernels.cpu.winograd import TileChunk, WinogradPanel, transform_outputs
from besra.kernels.cpu.winograd_transforms import WinogradScheme
from besra.kernels.feature_map import Epilogue, EpilogueWriter, FeatureMap
from besra.kernels.row_skipping import ActiveRows

LANES = 4


def record_stores(monkeypatch, create_call):
    """Return the value of each of the two stores of a call into a feature map of one pixel."""
    indices, stores = count(), np.zeros((2, LANES), FLOAT)
    monkeypatch.setattr(
        EpilogueWriter, "write", lambda writer, _, total: writer.target.store(next(indices) * LANES, total)
    )
    Cpu(threads=1).run_once([create_call(RecordingEpilogue(), FeatureMap(stores, 0, 1, 1, -1, LANES))])
    return stores


class RecordingEpilogue(Epilogue):
    """A separate type, so that no other test shares a kernel that was traced with the patch."""


@kernel
def store_pixel_pair(output: GemmOutput, sums: F32Ptr, zero: Int) -> None:
    output.store_group(zero, [zero, zero], zero, [[sums.load(x, LANES)] for x in (0, LANES)])


def test_strassen_stores_only_the_valid_pixel(monkeypatch):
    sums, ones = np.arange(2 * LANES, dtype=FLOAT), np.ones(LANES, FLOAT)
    stores = record_stores(
        monkeypatch,
        lambda epilogue, target: store_pixel_pair(
            GemmOutput(target, epilogue, 1, 1, ones, ones, None), sums, 0
        ),
    )
    assert (stores == sums[:LANES] + 1).all()


def test_winograd_stores_only_the_valid_pixel(monkeypatch):
    scheme, (sums, scratch) = WinogradScheme(2, 3, 1), np.zeros((2, 16, LANES), FLOAT)
    sums[3] = 7  # the point at infinity affects only the second output of a row
    panel = WinogradPanel(sums, np.arange(16, dtype=np.int32) * LANES, 0, 1, scratch, scheme, scheme)
    all_rows = ActiveRows(*(np.array(x, np.int32) for x in ([0, 1], [0], [1])))
    biases, chunk = np.ones(LANES, FLOAT), TileChunk(0, 1, 1, 2, all_rows, 0, 1)
    stores = record_stores(monkeypatch, lambda *operands: transform_outputs(panel, biases, *operands, chunk))
    assert (stores == 1).all()
