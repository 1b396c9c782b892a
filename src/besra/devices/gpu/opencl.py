"""OpenCL 1.2 or later, through PyOpenCL."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from besra.devices.gpu.base import Gpu
from besra.devices.gpu.driver import CommandQueue, DeviceLimits, Launch, require_same_process
from besra.errors import Error, require

INSTALL_HINT = "install your GPU's OpenCL driver, or pocl-opencl-icd for one that uses the CPU"


def describe_devices() -> list[str]:
    return [f"{device.name.strip()} ({device.platform.name.strip()})" for device in _list_devices()]


def _list_devices() -> list[Any]:
    """Return the devices of all platforms, GPUs first."""
    require_same_process("opencl")
    try:
        devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    except cl.Error:  # how the ICD loader reports that there are no platforms
        return []
    return sorted(devices, key=lambda device: not device.type & cl.device_type.GPU)


@contextmanager
def _translate_memory_errors() -> Iterator[None]:
    """Drivers allocate a buffer on its first use, so any command can run out of memory."""
    try:
        yield
    except cl.Error as error:
        status = cl.status_code
        if error.code not in (status.MEM_OBJECT_ALLOCATION_FAILURE, status.OUT_OF_RESOURCES):
            raise
        raise Error(f"the OpenCL device is out of memory; use a smaller input or batch ({error})") from None


class OpenClDevice(Gpu):
    dialect = "opencl"

    def __init__(self, index: int) -> None:
        self._device = device = _list_devices()[index]
        limits = DeviceLimits(
            device.max_compute_units,
            min(device.max_work_group_size, device.max_work_item_sizes[0]),
            device.local_mem_size,
            device.max_mem_alloc_size,
            has_float64="cl_khr_fp64" in device.extensions,
        )
        super().__init__(f"opencl:{index}", describe_devices()[index], limits)
        self._context = cl.Context([device])

    def create_queue(self) -> "_OpenClQueue":
        return _OpenClQueue(cl.CommandQueue(self._context))

    def _compile_kernel(self, name: str, text: str) -> Callable[[], Any]:
        is_exact = self._device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        options = ["-cl-fp32-correctly-rounded-divide-sqrt"] if is_exact else []
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            program = cl.Program(self._context, text).build(options)
        return partial(cl.Kernel, program, name)  # a kernel object stores the arguments of one launch


class _OpenClQueue(CommandQueue):
    def __init__(self, queue: Any) -> None:
        self._queue = queue
        self._downloads: list[Any] = []
        """PyOpenCL waits for a copy as soon as its event is collected."""

    @_translate_memory_errors()
    def allocate(self, size: int) -> Any:
        return cl.Buffer(self._queue.context, cl.mem_flags.READ_WRITE, size)

    @_translate_memory_errors()
    def upload(self, buffer: Any, offset: int, data: NDArray[np.uint8]) -> None:
        cl.enqueue_copy(self._queue, buffer, data, dst_offset=offset)

    @_translate_memory_errors()
    def download(self, buffer: Any, offset: int, destination: NDArray[np.uint8]) -> None:
        event = cl.enqueue_copy(self._queue, destination, buffer, src_offset=offset, is_blocking=False)
        self._downloads.append(event)

    def record_launches(self, launches: Sequence[Launch], batch_size: int) -> Callable[[], None]:
        device = self._queue.device
        for kernel, _, arguments, _, block_size in launches:
            limit = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device)
            require(block_size <= limit, f"{device.name} allows {limit} threads per block, not {block_size}")
            for index, argument in enumerate(arguments):
                kernel.set_arg(index, argument)

        @_translate_memory_errors()
        def enqueue_launches() -> None:
            for kernel, block_count, *_, block_size in launches:
                grid = block_count * block_size, batch_size
                cl.enqueue_nd_range_kernel(self._queue, kernel, grid, (block_size, 1))

        return enqueue_launches

    @_translate_memory_errors()
    def synchronize(self) -> None:
        self._queue.finish()
        self._downloads.clear()
