"""OpenCV's process-wide settings."""

from besra.devices import Cpu
from besra.devices.cpu.thread_pool import MAX_THREADS
from besra.ops.arrays import as_integer

threads: int | None = None


def setNumThreads(nthreads: int) -> None:
    """Set the thread count. 0 uses only the calling thread, and a negative number restores the default."""
    global threads
    count = as_integer(nthreads, "nthreads")
    threads = None if count < 0 else min(max(1, count), MAX_THREADS)


def getNumThreads() -> int:
    return Cpu(threads).threads
