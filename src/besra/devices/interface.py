"""The interface between the runtime and a device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from besra.jit import Call
from besra.jit.target import Target


class Symbol(NamedTuple):
    """A relocatable argument, whose value is `offset` plus the value that `name` is bound to."""

    name: str
    offset: int = 0


Task: TypeAlias = Sequence[Call]
"""Calls that run in order."""
Stage: TypeAlias = Sequence[Task]
"""Tasks that may run concurrently. All finish before the next stage starts."""


@dataclass(frozen=True)
class Program:
    """Stages compiled for a device. It contains no addresses, so it can be cached."""

    code: dict[str, NDArray[np.uint8]]
    """The object file or source of each kernel, by name."""
    commands: NDArray[Any]
    """The CPU's command buffer, or a GPU's launches."""
    relocations: dict[str, NDArray[np.int64]]
    """For each symbol and kernel, the offsets in `commands` to which its value is added."""


class ImageMemory(Protocol):
    """The memory of one image of a batch."""

    def bind_array(self, symbol: str, array: NDArray[Any]) -> None:
        """Bind `symbol` to the contents of `array`, for kernels to read."""

    def read(self, start: Symbol, shape: tuple[int, ...], dtype: str, like: Any = None) -> NDArray[Any]:
        """Return a view or a copy of the memory at `start`; a device array if `like` is one."""

    def write(self, start: Symbol, array: NDArray[Any]) -> None: ...


class Launcher(ImageMemory, Protocol):
    """A program with memory bound to its symbols, which is that of its first image. It is not thread-safe."""

    def select_batch(self, batch_size: int) -> Sequence[ImageMemory]:
        """Make launches run the program for `batch_size` images. Growth discards the memory's contents."""

    def reserve(self, symbol: str, size: int) -> None:
        """Bind `symbol` to `size` uninitialized bytes per image. Arrays read earlier keep their values."""

    def bind_constant(self, symbol: str, array: NDArray[Any]) -> None:
        """Bind an immutable `array`, of which all images and all launchers of a device share one copy."""

    def unbind(self, symbols: Sequence[str]) -> None: ...

    def prepare_launch(
        self, first_stage: int, stop_stage: int, results: Sequence[str] = ()
    ) -> Callable[[], None]:
        """Return a function that launches these stages while the launcher lives. `read` waits for them.

        A GPU then downloads the first bytes of all the symbols in `results` at once, for `read` to return.
        """

    def profile(self, first_stage: int, stop_stage: int) -> NDArray[np.float64]:
        """Run these stages, and return the seconds of each of their calls, in order."""


class Device(Protocol):
    name: str
    target: Target
    threads: int
    shares_host_memory: bool
    """Whether kernels access the host's arrays in place. Otherwise they are uploaded and downloaded."""

    @property
    def max_batch_bytes(self) -> int:
        """The memory that the images of one batch may take. It is 0 if the device runs one at a time."""

    def allocate(self, size: int) -> NDArray[np.uint8]:
        """Return host memory that suits `Launcher.bind_array`."""

    def compile(self, stages: Sequence[Stage], flush_denormals: bool) -> Program: ...

    def create_launcher(self, program: Program) -> Launcher: ...

    def run_once(self, calls: Sequence[Call], write_only: Sequence[NDArray[Any]] = ()) -> None:
        """Run independent `calls` whose pointer arguments are arrays, and leave the results in those arrays.

        A GPU skips the upload of the `write_only` arrays, which the calls must overwrite entirely.
        """


def replace_arrays_with_symbols(calls: Sequence[Call]) -> tuple[list[Call], dict[str, NDArray[Any]]]:
    """Return `calls` with a `Symbol` for each array argument, and the array to bind to each symbol."""
    arrays = {f"array {id(x)}": x for call in calls for x in call.arguments if getattr(x, "ndim", 0)}
    symbols = {id(x): Symbol(name) for name, x in arrays.items()}
    new_calls = [call._replace(arguments=[symbols.get(id(x), x) for x in call.arguments]) for call in calls]
    return new_calls, arrays
