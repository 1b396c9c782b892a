"""The operator interface: attributes, shape inference and a NumPy reference."""

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]

FLOAT = np.dtype(np.float32)

MAX_RANK = 32
"""The maximum rank that NumPy can broadcast."""


@dataclass(frozen=True, eq=False)
class TensorInfo:
    """The compile-time description of a tensor. Constants also have a `value`."""

    shape: Shape
    dtype: np.dtype[Any] = FLOAT
    value: Array | None = field(default=None, repr=False)
    dynamic_axis: int | None = None
    """An axis whose length is a capacity. The layer's last output is the number of valid entries."""

    @classmethod
    def from_array(cls, value: Array) -> "TensorInfo":
        return cls(value.shape, value.dtype, value)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Operator:
    """A frozen dataclass whose fields are the attributes.

    `infer_shapes` and `run_reference` take one argument per input, None for an omitted optional one,
    and return one result or a tuple. The reference folds constants, is the test oracle for the
    kernels, and is the fallback for an operator that has no kernel.
    """

    reads_values: ClassVar[bool] = True
    """False if the result depends only on the input shapes, and is therefore a constant."""

    accepts_dynamic_axis: ClassVar[bool] = False
    """True if inputs may have a dynamic axis, whose valid length is another input."""

    exposes_all_outputs: ClassVar[bool] = True
    """False if only the first output becomes a network output when the layer has no consumer."""

    @property
    def output_count(self) -> int:
        """A subclass with a fixed number of outputs overrides this with a class attribute."""
        return 1

    @property
    def declared_outputs(self) -> tuple[TensorInfo, ...]:
        """The outputs, if they are known even while the input shapes are not."""
        return ()

    def infer_shapes(self, *inputs: Any, **_: Any) -> TensorInfo | tuple[TensorInfo, ...]:
        """Return the outputs' shapes and types, or () if data-dependent. Raise `Error` for invalid inputs."""
        raise NotImplementedError

    def run_reference(self, *inputs: Any, **_: Any) -> Array | tuple[Array, ...]:
        """Compute the outputs in plain NumPy."""
        raise NotImplementedError

    def evaluate(self, *inputs: Array | None) -> tuple[Array, ...]:
        """Call `run_reference` with floating-point warnings disabled, and return a tuple of arrays."""
        with np.errstate(all="ignore"):
            results = self.run_reference(*inputs)
        return tuple(map(np.asarray, results if isinstance(results, tuple) else (results,)))


class Composite(Operator):
    """An operator that is defined by other operators, so it needs no shape inference, kernel or export rule.

    It remains one layer until the passes run, so that head matching can read its attributes.
    """

    def expand(self, add: Any, *inputs: Any, **_: Any) -> Any:
        """Add the equivalent layers with `add`, and return the output pins. `inputs` have static shapes."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Constant(Operator):
    value: Array = field(repr=False)

    __eq__, __hash__ = object.__eq__, object.__hash__

    def infer_shapes(self) -> TensorInfo:
        return TensorInfo.from_array(self.value)

    def run_reference(self) -> Array:
        return self.value
