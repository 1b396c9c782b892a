"""CUDA, through NVIDIA's bindings of the driver API. CuPy is needed only for device arrays."""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver
from numpy.typing import NDArray

from besra.devices.gpu.base import Gpu
from besra.devices.gpu.driver import CommandQueue, DeviceLimits, Launch, require_same_process
from besra.devices.gpu.nvrtc import compile_cuda
from besra.errors import Error, import_optional

INSTALL_HINT = "install NVIDIA's driver, and check that nvidia-smi lists the GPU"

_PINNED_BYTES = 2**25  # holds a 4K frame; large weights pass through it in chunks
_CHUNK_BYTES = 2**20  # the DMA of one chunk overlaps the staging of the next
_MAX_NAME_BYTES = 256
_DEPENDENT_LAUNCH_CAPABILITY, _DEPENDENT_LAUNCH_DRIVER = 90, 12030


def describe_devices() -> list[str]:
    require_same_process("cuda")
    try:
        _check_status(driver.cuInit(0))
    except (Error, RuntimeError):  # there is no GPU, or the bindings find no driver
        return []
    devices = (_check_status(driver.cuDeviceGet(i)) for i in range(_check_status(driver.cuDeviceGetCount())))
    names = (_check_status(driver.cuDeviceGetName(_MAX_NAME_BYTES, device)) for device in devices)
    return [name.partition(b"\0")[0].decode() for name in names]


def _check_status(result: tuple[Any, ...]) -> Any:
    """Return the value of a driver call, which follows its status."""
    if not result[0]:
        return result[-1]
    if result[0].name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise Error("the GPU is out of memory; use a smaller input or batch, or free GPU memory")
    raise Error(f"the CUDA driver failed with {result[0].name}; check the GPU with nvidia-smi")


class _PrimaryContext:
    """A device's primary context, which other libraries share. Inside `with`, it is current."""

    def __init__(self, device: Any) -> None:
        self._handle = _check_status(driver.cuDevicePrimaryCtxRetain(device))

    def __enter__(self) -> None:
        _check_status(driver.cuCtxPushCurrent(self._handle))

    def __exit__(self, *_: object) -> None:
        driver.cuCtxPopCurrent()

    def add_finalizer(self, owner: object, release: Callable[[Any], Any], resource: Any) -> None:
        """Call `release(resource)` when `owner` is collected, unless that is at exit or after a fork."""

        def finalize() -> None:
            if not driver.cuCtxPushCurrent(self._handle)[0]:
                release(resource)
                driver.cuCtxPopCurrent()

        weakref.finalize(owner, finalize).atexit = False


class _CudaBuffer:
    def __init__(self, context: _PrimaryContext, size: int) -> None:
        with context:
            self.address = int(_check_status(driver.cuMemAlloc(size)))
        context.add_finalizer(self, driver.cuMemFree, self.address)

    def __int__(self) -> int:
        return self.address


class CudaDevice(Gpu):
    dialect = "cuda"

    def __init__(self, index: int) -> None:
        device = _check_status(driver.cuDeviceGet(index))

        def get_attribute(name: str) -> int:
            attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return _check_status(driver.cuDeviceGetAttribute(attribute, device))

        limits = DeviceLimits(
            get_attribute("MULTIPROCESSOR_COUNT"),
            get_attribute("MAX_THREADS_PER_BLOCK"),
            get_attribute("MAX_SHARED_MEMORY_PER_BLOCK"),
            _check_status(driver.cuDeviceTotalMem(device)),
            has_float64=True,
        )
        major, minor = (get_attribute(f"COMPUTE_CAPABILITY_{x}") for x in ("MAJOR", "MINOR"))
        super().__init__(f"cuda:{index}", describe_devices()[index], limits, capability=10 * major + minor)
        self._context = _PrimaryContext(device)

    def create_queue(self) -> "_CudaStream":
        has_dependent_launch = (
            self.target.compute_capability >= _DEPENDENT_LAUNCH_CAPABILITY
            and _check_status(driver.cuDriverGetVersion()) >= _DEPENDENT_LAUNCH_DRIVER
        )
        return _CudaStream(self._context, has_dependent_launch)

    def _compile_kernel(self, name: str, text: str) -> Callable[[], Any]:
        image = compile_cuda(text, self.target.compute_capability)
        with self._context:
            module = _check_status(driver.cuModuleLoadData(image))
            function = _check_status(driver.cuModuleGetFunction(module, name.encode()))
        return lambda: function


class _CudaStream(CommandQueue):
    """Each launcher has a stream, so one caller's copies overlap another's kernels."""

    def __init__(self, context: _PrimaryContext, has_dependent_launch: bool) -> None:
        self._context, self._has_dependent_launch = context, has_dependent_launch
        with context:
            self._stream = _check_status(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
            self._event = _check_status(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        context.add_finalizer(self, driver.cuStreamDestroy, self._stream)
        context.add_finalizer(self, driver.cuEventDestroy, self._event)
        self._staging, self._staging_address, self._staged_bytes = np.empty(0, np.uint8), 0, 0
        self._pending_sources: list[Any] = []
        """Device arrays that must outlive the copies from them."""
        self._is_idle = True

    def allocate(self, size: int) -> _CudaBuffer:
        return _CudaBuffer(self._context, size)

    def allocate_host(self, size: int) -> NDArray[np.uint8]:
        with self._context:
            address = int(_check_status(driver.cuMemAllocHost(size)))
        memory = (ctypes.c_uint8 * size).from_address(address)
        self._context.add_finalizer(memory, driver.cuMemFreeHost, address)
        return np.frombuffer(memoryview(memory), np.uint8)

    def upload(self, buffer: _CudaBuffer, offset: int, data: NDArray[np.uint8]) -> None:
        with self._context:
            if isinstance(data, np.ndarray):
                for start in range(0, len(data), _CHUNK_BYTES):
                    chunk = data[start : start + _CHUNK_BYTES]
                    source, destination = self._copy_to_staging(chunk), buffer.address + offset + start
                    self._enqueue(driver.cuMemcpyHtoDAsync, destination, source, len(chunk))
            else:
                self._wait_for_cupy_stream()
                self._enqueue(driver.cuMemcpyDtoDAsync, buffer.address + offset, data.data.ptr, len(data))
                self._pending_sources.append(data)

    def download(self, buffer: _CudaBuffer, offset: int, destination: NDArray[np.uint8]) -> None:
        with self._context:
            source, size = buffer.address + offset, len(destination)
            if isinstance(destination, np.ndarray):
                self._enqueue(driver.cuMemcpyDtoHAsync, destination, source, size)
            else:
                self._wait_for_cupy_stream()  # CuPy's pool may return memory that its stream still uses
                self._enqueue(driver.cuMemcpyDtoDAsync, destination.data.ptr, source, size)

    def record_launches(self, launches: Sequence[Launch], batch_size: int) -> Callable[[], None]:
        """Build a CUDA graph, in which independent launches run concurrently."""
        if not launches:
            return lambda: None
        with self._context:
            graph = _check_status(driver.cuGraphCreate(0))
            try:
                nodes: list[Any] = []
                for launch in launches:
                    parents = [nodes[x] for x in launch.dependencies]
                    nodes.append(self._add_node(graph, launch, batch_size, parents))
                executable = _check_status(driver.cuGraphInstantiate(graph, 0))
            finally:
                driver.cuGraphDestroy(graph)

        def launch_graph() -> None:
            with self._context:
                self._enqueue(driver.cuGraphLaunch, executable)

        self._context.add_finalizer(launch_graph, driver.cuGraphExecDestroy, executable)
        return launch_graph

    def synchronize(self) -> None:
        if not self._is_idle:
            with self._context:
                _check_status(driver.cuStreamSynchronize(self._stream))
            self._is_idle = True
            self._pending_sources.clear()
        self._staged_bytes = 0

    def _enqueue(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._is_idle = False
        _check_status(function(*arguments, self._stream))

    def _wait_for_cupy_stream(self) -> None:
        """Make this stream wait for CuPy's current stream, with which DLPack has synchronized."""
        cupy_stream = import_optional("cupy", "cuda").cuda.get_current_stream()
        _check_status(driver.cuEventRecord(self._event, cupy_stream.ptr))
        _check_status(driver.cuStreamWaitEvent(self._stream, self._event, 0))

    def _copy_to_staging(self, data: NDArray[np.uint8]) -> int:
        """Copy `data` to pinned memory that no pending transfer uses, and return its address."""
        if (required_bytes := self._staged_bytes + len(data)) > len(self._staging):
            self.synchronize()
            if len(self._staging) < _PINNED_BYTES:
                self._staging = self.allocate_host(min(2 * required_bytes, _PINNED_BYTES))
                self._staging_address = self._staging.ctypes.data
        start, self._staged_bytes = self._staged_bytes, self._staged_bytes + len(data)
        self._staging[start : self._staged_bytes] = data
        return self._staging_address + start

    def _add_node(self, graph: Any, launch: Launch, batch_size: int, parents: list[Any]) -> Any:
        values = np.array(list(map(int, launch.arguments)), np.int64)
        pointers = values.ctypes.data + values.itemsize * np.arange(len(values), dtype=np.int64)
        parameters = driver.CUDA_KERNEL_NODE_PARAMS()
        parameters.func, parameters.kernelParams = launch.kernel, pointers.ctypes.data
        parameters.gridDimX, parameters.gridDimY, parameters.gridDimZ = launch.block_count, batch_size, 1
        parameters.blockDimX, parameters.blockDimY, parameters.blockDimZ = launch.block_size, 1, 1
        if not self._has_dependent_launch:
            return _check_status(driver.cuGraphAddKernelNode(graph, parents, len(parents), parameters))
        # With programmatic edges, the node starts early and blocks in `wait_for_dependencies`.
        node = _check_status(driver.cuGraphAddKernelNode(graph, [], 0, parameters))
        edge = driver.CUgraphEdgeData()
        edge.type = driver.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
        edge.from_port = driver.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
        add_edges = getattr(driver, "cuGraphAddDependencies_v2", driver.cuGraphAddDependencies)  # CUDA 12, 13
        for parent in parents:
            _check_status(add_edges(graph, [parent], [node], [edge], 1))
        return node
