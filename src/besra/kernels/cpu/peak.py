"""A microbenchmark of one core's peak FMA throughput."""

from besra.jit import F32Ptr, Int, Variable, fma, kernel, loop

FMA_CHAIN_COUNT = 12  # enough independent chains to fill two FMA pipelines, within 16 registers


@kernel
def run_fma_chains(values: F32Ptr, iteration_count: Int, lanes: int) -> None:
    factor = values.load(0, lanes)
    sums = [Variable(factor + chain) for chain in range(FMA_CHAIN_COUNT)]
    for _ in loop(iteration_count):
        for total in sums:
            total.set(fma(total, factor, factor))
    values[0] = sum(sums, factor)
