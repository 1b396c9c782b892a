"""A process for each library, so that a crash or a thread pool of one cannot affect another's turn."""

import multiprocessing
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from itertools import cycle
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from besra.benchmark.engines import EngineLoader, EngineRequest, Tensors
from besra.errors import Error
from besra.support.timing import time_turn

_IDLE_POLL_SECONDS, _IDLE_TIMEOUT_SECONDS = 0.02, 1.0
_MAX_IDLE_LOAD = 0.1  # of one core

_runners: dict[object, Callable[[], object]] = {}
"""In a worker process, a function for each loaded engine that runs it on its next input."""


class WarmUp(NamedTuple):
    version: str
    device: str
    outputs: Tensors
    """For the first input."""


class EngineWorker:
    def __init__(self, module_name: str) -> None:
        self._module_name = module_name
        context = multiprocessing.get_context("spawn")  # forking a process that has threads is unsafe
        self._connection, child = context.Pipe()
        self._process = context.Process(target=_serve_requests, args=[child], daemon=True)
        self._process.start()
        child.close()

    def load_engine(
        self, key: object, load: EngineLoader, request: EngineRequest, inputs: Sequence[Any]
    ) -> WarmUp | None:
        return self._call(_load_engine, self._module_name, key, load, request, inputs)

    def take_turn(self, key: object) -> float:
        """Return the median seconds per call of the engine that was loaded as `key`."""
        return self._call(_take_turn, key)

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._connection.close()

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run `function` in the process. Raise `Error` for any failure there."""
        try:
            self._connection.send((function, arguments))
            result = self._connection.recv()
        except (EOFError, OSError):
            self._process.join()
            raise Error(f"its process ended with status {self._process.exitcode}") from None
        if isinstance(result, Error):
            raise result
        return result


def _serve_requests(connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles it, and ends this process
    os.dup2(2, 1)  # what a library prints must not mix with the report
    warnings.simplefilter("ignore")
    while True:
        try:
            function, arguments = connection.recv()
        except EOFError:
            return
        try:
            result = function(*arguments)
        except Error as error:
            result = error
        except Exception as error:
            result = Error(f"{type(error).__name__}: {' '.join(str(error).split())}")
        _wait_until_idle()
        connection.send(result)


def _load_engine(
    module_name: str, key: object, load: EngineLoader, request: EngineRequest, inputs: Sequence[Any]
) -> WarmUp | None:
    if not (engine := load(request)):
        return None
    next_inputs = cycle(inputs)
    _runners[key] = lambda: engine.run(next(next_inputs))
    outputs = {name: np.array(x) for name, x in engine.run(next(next_inputs)).items()}
    return WarmUp(sys.modules[module_name].__version__.partition("-")[0], engine.device, outputs)


def _take_turn(key: object) -> float:
    return time_turn(_runners[key])


def _wait_until_idle() -> None:
    """Return once this process's threads have stopped spinning, as thread pools do after a call."""
    deadline = time.monotonic() + _IDLE_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        start = time.process_time()
        time.sleep(_IDLE_POLL_SECONDS)
        if time.process_time() - start < _MAX_IDLE_LOAD * _IDLE_POLL_SECONDS:
            return
