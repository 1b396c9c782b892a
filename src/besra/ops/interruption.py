"""Ctrl-C during a long native call. Python runs signal handlers only between the main thread's bytecodes."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

_POLL_SECONDS = 0.05  # on Windows, no signal interrupts a wait


def run_interruptibly(launch: Callable[[], None], cancel: Callable[[], None]) -> None:
    """Run `launch`. If a signal handler raises meanwhile, call `cancel`, wait for `launch`, and re-raise."""
    if threading.current_thread() is not threading.main_thread():
        return launch()
    with ThreadPoolExecutor(1) as executor:
        try:
            try:
                future = executor.submit(launch)
            except RuntimeError:  # the thread limit, or interpreter shutdown
                return launch()
            while not future.done():
                wait([future], _POLL_SECONDS)
        except BaseException:
            cancel()
            raise
    return future.result()
