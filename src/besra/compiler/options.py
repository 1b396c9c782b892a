"""Settings of one compilation. Users get the defaults; tests override them to force rare schedules.

Their `repr` is part of the plan-cache key.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class CostModel:
    """The parameters of the CPU scheduler and of the Winograd selection. Cycles were measured on Zen 5."""

    min_task_cycles: float = 10_000  # less work does not pay for waking a thread and moving its data
    max_task_cycles: float = 3e8  # about 0.1 s; native code cannot be interrupted, so longer work is split
    barrier_cycles: float = 2_000
    row_tile_cycles: float = 150  # to enter a kernel and fill its pipeline
    row_tile_pixels: int = 160
    spill_cycles_per_byte: float = 1 / 32  # to pass a feature map through L3
    max_fusion_group_size: int = 24

    min_sparse_size: int = 224  # inputs and outputs; a narrower layer has too few zeros to pay for packing
    strassen_sum_cost: float = 0.8  # of storing a vector of sums, relative to an FMA for each of its lanes

    # The following were measured on Skylake.
    winograd_tile_sizes: tuple[int, ...] = (2, 3, 4, 5, 6, 7)  # outputs per axis and phase of a dilation
    transform_cycles: float = 0.5  # per vector of a Winograd tile, and per point of its height and width
    im2col_cycles: float = 2  # per vector that direct convolution copies
    stream_cycles_per_byte: float = 1 / 32  # for prefetched data that does not fit L2
    memory_cycles_per_byte: float = 1 / 3.5  # to fetch weights from DRAM, which overlaps with arithmetic
    size_penalty_cycles: float = 2  # per vector of weights, for the memory that it takes


@dataclass(frozen=True)
class CompileOptions:
    flush_denormals: bool = True
    """Denormal numbers slow a network down and never affect its results. The box operators keep them."""
    cost_model: CostModel = CostModel()
    skip_rows: bool = True
    """Whether the CPU skips the rows that a frame does not need. See `cpu.row_skipping`."""
    force_int8: bool = False
    """Whether the CPU stores every 8-bit feature map as bytes, even where `cpu.int8_costs` prefers floats."""
    autotune: bool = True
    """Whether a GPU validates and times each step's alternatives."""
    alternative_index: int = 0
    """The alternative to take, unchecked, without `autotune`. It wraps around."""
    warp_tile_index: int | None = None
    """The entry of `gpu.mma_tiles.WARP_TILES` to use instead of the shortlist."""
