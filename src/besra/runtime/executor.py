"""Execution of plans: the thread-safe `Executor`, and `IoBinding` for calls with minimal overhead."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial

import numpy as np

from besra.devices import Device
from besra.graph import Array
from besra.runtime.context import ExecutionContext
from besra.runtime.plan import LayerInfo, Plan, Port
from besra.support.object_pool import ObjectPool

MAX_BATCH_SIZE = 16
"""It fills a large GPU even with small feature maps, and leaves a list of 32 two batches to overlap."""


class Executor:
    """Runs a plan from any number of threads. Each call takes a context, with its arena, from a pool."""

    def __init__(self, plan: Plan, device: Device, has_host_outputs: bool = False) -> None:
        """Without `has_host_outputs`, the outputs are device arrays if any input is one."""
        self.plan, self.device = plan, device
        self._contexts = ObjectPool(partial(ExecutionContext, plan, device, has_host_outputs))
        self._image_bytes = plan.arena_bytes + sum(map(Port.count_bytes, plan.outputs.values()))

    def run(self, inputs: Mapping[str, Array], layer_seconds: Array | None = None) -> dict[str, Array]:
        """Return the outputs. `inputs` are not checked, and must be contiguous and match the plan's ports."""
        context = self._contexts.acquire()
        try:
            return context.run(inputs, layer_seconds)
        finally:
            self._contexts.release(context)

    def run_pipelined(self, calls: Iterable[Mapping[str, Array]]) -> Iterator[dict[str, Array]]:
        """Yield each call's outputs. A GPU runs batches, and uploads each while it computes the last."""
        if not self.device.max_batch_bytes:
            yield from map(self.run, calls)
            return
        with ExitStack() as stack:
            in_flight, idle = deque[ExecutionContext](), None
            for batch in self._fill_batches(calls):
                if not (context := idle):
                    stack.callback(self._contexts.release, context := self._contexts.acquire())
                context.submit(batch)
                in_flight.append(context)
                if len(in_flight) > 1:
                    yield from (idle := in_flight.popleft()).read_outputs()
            for context in in_flight:
                yield from context.read_outputs()

    def _fill_batches(self, calls: Iterable[Mapping[str, Array]]) -> Iterator[list[Mapping[str, Array]]]:
        """Each image of a batch takes as much memory as the largest."""
        batch, max_bytes = list[Mapping[str, Array]](), 0
        for inputs in calls:
            byte_count = self._image_bytes + sum(x.nbytes for x in inputs.values())
            max_bytes = max(max_bytes, byte_count)
            if batch and (len(batch) + 1) * max_bytes > self.device.max_batch_bytes:
                yield batch
                batch, max_bytes = [], byte_count
            batch.append(inputs)
            if len(batch) == MAX_BATCH_SIZE:
                yield batch
                batch, max_bytes = [], 0
        if batch:
            yield batch

    def profile(self, inputs: Mapping[str, Array], runs: int) -> list[tuple[LayerInfo, float]]:
        """Return each layer's minimum seconds over `runs`, summed over the threads."""
        seconds = np.zeros((runs, len(self.plan.layers)))
        for layer_seconds in seconds:
            self.run(inputs, layer_seconds)
        return list(zip(self.plan.layers, seconds.min(0).tolist(), strict=True))


class IoBinding:
    """A plan without host calls or error flags, bound to preallocated arrays, for calls of microseconds.

    One thread at a time writes the inputs in `arrays`, calls `launch`, and reads the outputs from `arrays`.
    """

    def __init__(self, plan: Plan, device: Device, preallocated: Mapping[str, Array]) -> None:
        ports = plan.inputs | plan.outputs | {port.symbol: port for port in plan.count_ports}
        self.arrays = arrays = {name: np.zeros(port.shape, port.dtype) for name, port in ports.items()}
        arrays.update(preallocated)
        self._context = context = ExecutionContext(plan, device)
        if device.shares_host_memory:
            for name, port in ports.items():
                context.launcher.bind_array(port.symbol, arrays[name])
            self.launch = context.launcher.prepare_launch(0, plan.stage_count)
        else:
            self.launch = lambda: arrays.update(context.run(arrays), **context.counts)
