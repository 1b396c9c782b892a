"""The mutable state of one call or batch at a time: a launcher with its arena."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from besra.devices import Device, Symbol
from besra.devices.dlpack import find_device_array
from besra.devices.interface import ImageMemory
from besra.errors import Error, error_context
from besra.graph import Array
from besra.runtime.plan import ARENA, CONSTANTS, ERROR_FLAGS, BufferView, HostCall, Plan, Port


class ExecutionContext:
    def __init__(self, plan: Plan, device: Device, has_host_outputs: bool = False) -> None:
        self._plan, self.launcher = plan, device.create_launcher(plan.program)
        self._has_host_outputs, self._like = has_host_outputs or device.shares_host_memory, None
        self.launcher.reserve(ARENA, plan.arena_bytes)
        self.launcher.bind_constant(CONSTANTS, plan.constants)
        results = (*plan.count_ports, *plan.outputs.values())
        self._result_bytes = {port.symbol: port.count_bytes() for port in results}
        result_symbols = [ERROR_FLAGS] * bool(plan.error_flags) + list(self._result_bytes)
        # Results with a dynamic axis are copied out, so every call can reuse their buffers.
        for symbol in {x.symbol for x in results if x.count_symbol or x in plan.count_ports}:
            self.launcher.reserve(symbol, self._result_bytes.pop(symbol))
        self._host_views = {
            port.symbol: self.launcher.read(Symbol(port.symbol), port.shape, port.dtype)
            for port in plan.outputs.values()
            if port.count_symbol and device.shares_host_memory
        }
        bounds = pairwise([0, *(call.before_stage for call in plan.host_calls), plan.stage_count])
        self._segments = [
            (stages, self._prepare_launches(*stages, [] if host_call else result_symbols), host_call)
            for stages, host_call in zip(bounds, [*plan.host_calls, None], strict=True)
        ]
        self.counts: dict[str, Array] = {}
        """The lengths of the dynamic axes in the last outputs that were read, by symbol."""
        self._count_symbols = list({port.count_symbol for port in plan.outputs.values() if port.count_symbol})
        self._per_call_symbols = [*self._result_bytes, *(port.symbol for port in plan.inputs.values())]
        self._images: Sequence[ImageMemory] = ()
        self._clear_flag_count = 0
        """The number of images whose error flags are known to be zero."""

    def _prepare_launches(self, first: int, stop: int, results: Sequence[str]) -> list[Callable[[], None]]:
        if not self._plan.is_long_running:
            return [self.launcher.prepare_launch(first, stop, results)]
        return [self.launcher.prepare_launch(stage, stage + 1) for stage in range(first, stop)]

    def run(self, inputs: Mapping[str, Array], layer_seconds: Array | None = None) -> dict[str, Array]:
        self.submit([inputs], layer_seconds)
        (outputs,) = self.read_outputs(layer_seconds)
        return outputs

    def submit(self, batch: Sequence[Mapping[str, Array]], layer_seconds: Array | None = None) -> None:
        """Launch the plan, asynchronously on a GPU. With `layer_seconds`, add each layer's time to it."""
        plan, launcher, call_seconds = self._plan, self.launcher, []
        self._like = None if self._has_host_outputs else find_device_array(batch[0].values())
        self._bind_batch(batch)
        for stages, launches, host_call in self._segments:
            if layer_seconds is None:
                for launch in launches:
                    launch()
            else:
                call_seconds.append(launcher.profile(*stages))
            if host_call:
                for image in self._images:
                    self._run_host_call(image, host_call, layer_seconds)
        if layer_seconds is not None:
            np.add.at(layer_seconds, plan.call_layer_indices, np.concatenate(call_seconds))

    def read_outputs(self, layer_seconds: Array | None = None) -> Iterator[dict[str, Array]]:
        """Yield each image's outputs, so that an image's error follows the results of those before it."""
        like, self._like = self._like, None
        try:
            for image in self._images:
                yield self._read_image(image, like, layer_seconds)
        finally:
            self.launcher.unbind(self._per_call_symbols)
        self._clear_flag_count = len(self._images)

    def _bind_batch(self, batch: Sequence[Mapping[str, Array]]) -> None:
        plan, launcher = self._plan, self.launcher
        if len(batch) != len(self._images):
            self._images = ()  # in case there is no memory for the batch
            self._images = launcher.select_batch(len(batch))
        if len(batch) > 1:  # a buffer that grew for a later image would lose the earlier ones
            for name, port in plan.inputs.items():
                launcher.reserve(port.symbol, max(inputs[name].nbytes for inputs in batch))
        for image, inputs in zip(self._images, batch, strict=True):
            for name, port in plan.inputs.items():
                image.bind_array(port.symbol, inputs[name])
        for symbol, size in self._result_bytes.items():
            launcher.reserve(symbol, size)
        if plan.error_flags and self._clear_flag_count < len(batch):
            launcher.reserve(ERROR_FLAGS, 8 * len(plan.error_flags))
            for image in self._images:
                image.write(Symbol(ERROR_FLAGS), np.zeros(len(plan.error_flags), np.int64))
        self._clear_flag_count = 0  # until the call has succeeded

    def _read_image(self, image: ImageMemory, like: Any, layer_seconds: Array | None) -> dict[str, Array]:
        subgraph, ports = self._plan.dynamic_subgraph, self._plan.outputs.items()
        if self._plan.error_flags:
            self._check_error_flags(image)
        self.counts = {symbol: image.read(Symbol(symbol), (), "i4") for symbol in self._count_symbols}
        outputs = {name: self._read_port(image, port, None if subgraph else like) for name, port in ports}
        if subgraph:
            start = time.perf_counter()
            outputs = {name: np.asarray(x, like=like) for name, x in subgraph.run(outputs).items()}
            if layer_seconds is not None:
                layer_seconds[-1] += time.perf_counter() - start
        return outputs

    def _check_error_flags(self, image: ImageMemory) -> None:
        """Raise the error of the first layer that set a flag, as it may have caused the others."""
        flags = self._plan.error_flags
        values = image.read(Symbol(ERROR_FLAGS), (len(flags),), "i8")
        for index in values.nonzero()[0]:
            raise Error(f"{flags[index].context}: {flags[index].message.format(values[index])}")

    def _read_port(self, image: ImageMemory, port: Port, like: Any) -> Array:
        read, axis = image.read, port.dynamic_axis or 0
        if port.count_symbol is None:
            return read(Symbol(port.symbol), port.shape, port.dtype, like)
        count = self.counts[port.count_symbol].item()
        padded = self._host_views.get(port.symbol)
        if padded is None:
            if math.prod(port.shape[:axis]) <= 1:  # the valid elements are a prefix, so download only those
                shape = (*port.shape[:axis], count, *port.shape[axis + 1 :])
                return read(Symbol(port.symbol), shape, port.dtype, like)
            padded = read(Symbol(port.symbol), port.shape, port.dtype, like)
        return padded[(slice(None),) * axis + (slice(count),)].copy()

    def _run_host_call(self, image: ImageMemory, call: HostCall, layer_seconds: Array | None) -> None:
        """Run `call` in NumPy. On a GPU, the measured time includes the download and the upload."""
        start, layer = time.perf_counter(), self._plan.layers[call.layer_index]
        with error_context(f"{type(call.op).__name__} {layer.name!r}"):
            operands = (image.read(*x) if isinstance(x, BufferView) else x for x in call.operands)
            results = call.op.evaluate(*operands)
        for view, result in zip(call.results, results, strict=True):
            image.write(view.start, result.astype(view.dtype, copy=False))
        if layer_seconds is not None:
            layer_seconds[call.layer_index] += time.perf_counter() - start
