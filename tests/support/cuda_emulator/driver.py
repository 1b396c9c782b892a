"""The part of `cuda.bindings.driver` that besra calls, on the host.

It is strict wherever leniency could hide a bug: calls need a current context, new memory holds NaN, a
stream does nothing until it is synchronized, and a graph runs in a random order that its edges allow.
"""

import ctypes
import random
import threading
from functools import wraps
from graphlib import TopologicalSorter
from types import SimpleNamespace

import numpy as np
from cuda.bindings import driver as bindings

from tests.support.cuda_emulator.compiler import load_scheduler

MEMORY_BYTES = 2**30
ALIGNMENT = 256
SUCCESS = bindings.CUresult.CUDA_SUCCESS

CUdevice_attribute = bindings.CUdevice_attribute
CUevent_flags = bindings.CUevent_flags
CUgraphDependencyType = bindings.CUgraphDependencyType
CUgraphEdgeData = bindings.CUgraphEdgeData
CUstream_flags = bindings.CUstream_flags
CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC = bindings.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
CUDA_KERNEL_NODE_PARAMS = SimpleNamespace

attributes = {
    "MULTIPROCESSOR_COUNT": 2,
    "MAX_THREADS_PER_BLOCK": 1024,
    "MAX_SHARED_MEMORY_PER_BLOCK": 48 * 1024,
    "COMPUTE_CAPABILITY_MAJOR": 9,
    "COMPUTE_CAPABILITY_MINOR": 0,
}
allocations = {}
_thread_state = threading.local()
_scheduler_lock = threading.Lock()
_random = random.Random(0)


def driver_call(function):
    @wraps(function)
    def call(*arguments):
        assert getattr(_thread_state, "context_depth", 0), f"{function.__name__} needs a current context"
        try:
            return SUCCESS, function(*arguments)
        except MemoryError:
            return bindings.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None

    return call


def create_stub(value):
    return lambda *_: (SUCCESS, value)


cuInit = cuDeviceGet = cuDevicePrimaryCtxRetain = create_stub(0)
cuDeviceGetCount = create_stub(1)
cuDeviceGetName = create_stub(b"Emulator\0 ")
cuDeviceTotalMem = create_stub(2**33)
cuDriverGetVersion = create_stub(13000)
cuStreamDestroy = cuEventDestroy = cuGraphDestroy = cuGraphExecDestroy = driver_call(lambda _: None)
cuStreamCreate = cuGraphCreate = driver_call(lambda flags: [])
cuEventCreate = driver_call(lambda flags: None)
# The mock of CuPy is synchronous, so there is nothing to wait for.
cuEventRecord = cuStreamWaitEvent = driver_call(lambda *_: None)


def cuDeviceGetAttribute(attribute, device):
    return SUCCESS, attributes[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]


def cuCtxPushCurrent(context):
    _thread_state.context_depth = getattr(_thread_state, "context_depth", 0) + 1
    return (SUCCESS,)


def cuCtxPopCurrent():
    _thread_state.context_depth -= 1
    return SUCCESS, 0


@driver_call
def cuMemAlloc(size):
    if size > MEMORY_BYTES:
        raise MemoryError
    memory = np.full(size + ALIGNMENT, 0xFF, np.uint8)
    address = memory.ctypes.data + -memory.ctypes.data % ALIGNMENT
    allocations[address] = memory
    return address


@driver_call
def cuMemFree(address):
    del allocations[address]


@driver_call
def cuMemcpyDtoDAsync(destination, source, size, stream):
    address = destination.ctypes.data if isinstance(destination, np.ndarray) else destination
    stream.append(lambda: ctypes.memmove(address, source, size))


cuMemAllocHost, cuMemFreeHost = cuMemAlloc, cuMemFree
cuMemcpyHtoDAsync = cuMemcpyDtoHAsync = cuMemcpyDtoDAsync


@driver_call
def cuStreamSynchronize(stream):
    while stream:
        stream.pop(0)()


@driver_call
def cuModuleLoadData(path):
    with _scheduler_lock:
        load_scheduler()
    return ctypes.CDLL(path)


@driver_call
def cuModuleGetFunction(module, name):
    return SimpleNamespace(name=name, module=module)


class KernelNode:
    def __init__(self, parameters, parents):
        self.parents, self.function = list(parents), parameters.func
        self.grid, self.batch_size = (parameters.gridDimX, parameters.blockDimX), parameters.gridDimY
        count = ctypes.c_int.in_dll(self.function.module, "argument_count").value
        pointers = (ctypes.POINTER(ctypes.c_int64) * count).from_address(parameters.kernelParams)
        self.arguments = (ctypes.c_int64 * count)(*(pointer[0] for pointer in pointers))

    def run(self):
        for image in _random.sample(range(self.batch_size), self.batch_size):
            with _scheduler_lock:
                is_reversed = _random.random() < 0.5
                is_convergent = load_scheduler()(
                    self.function.module.run_thread, self.arguments, *self.grid, image, is_reversed
                )
            assert is_convergent, f"the threads of {self.function.name} diverge at a barrier or an mma"


@driver_call
def cuGraphAddKernelNode(graph, parents, parent_count, parameters):
    graph.append(KernelNode(parameters, parents[:parent_count]))
    return graph[-1]


@driver_call
def cuGraphAddDependencies(graph, parents, children, edges, count):
    for parent, child in zip(parents, children, strict=True):
        child.parents.append(parent)


cuGraphInstantiate = driver_call(lambda graph, flags: graph)


@driver_call
def cuGraphLaunch(graph, stream):
    sorter, ready = TopologicalSorter({node: node.parents for node in graph}), []
    sorter.prepare()
    while sorter.is_active():
        ready += sorter.get_ready()
        node = ready.pop(_random.randrange(len(ready)))
        stream.append(node.run)
        sorter.done(node)
