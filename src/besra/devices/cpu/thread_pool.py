"""The process's worker threads.

They are Python threads that poll their mailboxes inside one kernel, without the GIL, and block on a Python
lock when idle. So the pool needs no operating-system API beyond Python's.
"""

import ctypes
import math
import os
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path

from besra.devices.cpu.compiler import leak_reference, prepare_call
from besra.devices.cpu.interpreter import MAILBOX_WORDS, poll_mailbox
from besra.jit.target import Target

MAX_THREADS = 256


def count_allowed_cpus() -> int:
    """Return the number of CPUs that the process's affinity mask and cgroup quota allow."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(count, _read_cpu_quota() or count)


@cache
def _read_cpu_quota() -> int | None:
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2, then v1
        with suppress(OSError, ValueError):  # without a quota, the files are absent or hold "max" or -1
            quota, period = map(int, " ".join(Path("/sys/fs/cgroup", f).read_text() for f in files).split())
            if quota > 0:
                return math.ceil(quota / period)
    return None


class Mailboxes:
    def __init__(self, count: int) -> None:
        size = 8 * MAILBOX_WORDS
        self._memory = ctypes.create_string_buffer(size * (count + 1))
        self.address = -(-ctypes.addressof(self._memory) // size) * size


class ThreadPool:
    """Serves one program at a time. A caller that cannot acquire `lock` runs all of its tasks itself."""

    def __init__(self) -> None:
        self.mailboxes = Mailboxes(MAX_THREADS)
        leak_reference(self.mailboxes)
        self.reset()

    def reset(self) -> None:
        """Discard the workers, which do not exist in the child of a fork."""
        self.lock = threading.Lock()
        self._wake_locks: list[threading.Lock] = []
        ctypes.memset(self.mailboxes.address, 0, 8 * MAILBOX_WORDS * MAX_THREADS)

    def wake_workers(self, worker_count: int, target: Target) -> None:
        """Make `worker_count` workers poll their mailboxes. The caller must hold `lock`."""
        if len(self._wake_locks) < worker_count:
            with suppress(RuntimeError):  # at the thread limit or at shutdown, the caller runs their tasks
                for index in range(len(self._wake_locks) + 1, worker_count + 1):
                    self._start_worker(index, target)
        for wake_lock in self._wake_locks[:worker_count]:
            if wake_lock.locked():
                wake_lock.release()

    def _start_worker(self, index: int, target: Target) -> None:
        wake_lock, run = threading.Lock(), prepare_call(poll_mailbox(self.mailboxes.address, index), target)

        def run_worker() -> None:
            while wake_lock.acquire():
                run()

        threading.Thread(target=run_worker, name=f"besra-{index}", daemon=True).start()
        self._wake_locks.append(wake_lock)


class _ThreadState(threading.local):
    is_pool_disabled = False


def disable_thread_pool() -> None:
    """Disable the thread pool for the calling thread, which keeps one CPU busy by itself."""
    thread_state.is_pool_disabled = True


pool, thread_state = ThreadPool(), _ThreadState()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.reset)
