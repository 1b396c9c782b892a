"""The types and the registry that operator translators use.

A translator takes a builder and the operator's inputs. Its keyword-only parameters are the attributes
that it supports. `TfBuilder.run_translator` checks `data_format` for all of them.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, TypeVar

import numpy as np

from besra.errors import Error, require
from besra.graph import Array, Operator, custom
from besra.graph import operators as ops
from besra.graph.graph import MAX_PINS, Graph, Operand, Pin

TO_NCHW, TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)


@dataclass(frozen=True)
class TfTensor:
    """A tensor of the model file."""

    pin: Pin
    is_nchw: bool = False
    """Whether the pin is NCHW where the file's tensor is NHWC."""
    block_shape: tuple[int, ...] = (1, 1)
    """The block shape of a deferred SpaceToBatchND, which becomes the dilation of a convolution."""

    @property
    def is_constant(self) -> bool:
        return self.pin.value is not None

    def get_constant(self, name: str) -> Array:
        if self.pin.value is None:
            raise Error(f"input {name!r} must be constant; export the model with fixed sizes")
        return self.pin.value.transpose(TO_NHWC) if self.is_nchw else self.pin.value

    def get_ints(self, name: str) -> list[int]:
        values = self.get_constant(name)
        require(values.size <= MAX_PINS, f"input {name!r} has {values.size} values; the limit is {MAX_PINS}")
        return values.astype(int).ravel().tolist()

    def get_int(self, name: str) -> int:
        values = self.get_ints(name)
        require(len(values) == 1, f"input {name!r} must be one number, got {len(values)}")
        return values[0]

    def map_axis(self, axis: int) -> int:
        """Return the axis of `pin` that corresponds to `axis` in the file's layout."""
        require(not self.is_nchw or -4 <= axis < 4, f"axis {axis} is out of range for a 4-D feature map")
        return TO_NHWC[axis] if self.is_nchw else axis

    def with_pin(self, pin: Pin) -> "TfTensor":
        return replace(self, pin=pin)


@dataclass(frozen=True)
class TfBuilder:
    """Adds the layers for one of the file's operators."""

    graph: Graph
    name: str = ""
    _transposes: dict[tuple[Pin, tuple[int, ...]], Pin] = field(default_factory=dict)

    def with_name(self, name: str) -> "TfBuilder":
        return replace(self, name=name)

    def add_input(self, shape: Sequence[int | None] | None, dtype: Any) -> TfTensor:
        """Add a graph input. A 4-D one is transposed first, so that callers can feed NCHW after that."""
        x = TfTensor(self.graph.input(self.name, shape, dtype=dtype))
        return TfTensor(self.to_nchw(x), is_nchw=True) if len(shape or ()) == 4 else x

    def add(self, op: Operator, *inputs: Operand) -> Pin:
        """Add the layer that carries the operator's name."""
        return self.graph.add(op, *inputs, name=self.name)

    def add_aux(self, op: Operator, *inputs: Operand) -> Pin:
        """Add an auxiliary layer of the operator."""
        return self.graph.add(op, *inputs, name=f"{self.name}:{type(op).__name__}")

    def add_nchw(self, op: Operator, x: TfTensor, *others: Operand) -> TfTensor:
        """Like `add`, for an operator whose first input and output are NCHW feature maps."""
        return TfTensor(self.add(op, self.to_nchw(x), *others), is_nchw=True)

    def add_constant(self, value: Array | np.generic) -> TfTensor:
        return TfTensor(self.graph.add_constant(value))

    def to_nchw(self, x: TfTensor) -> Pin:
        return self.check_unbatched(x).pin if x.is_nchw else self._add_transpose(x.pin, TO_NCHW, TO_NHWC)

    def to_nhwc(self, x: TfTensor) -> Pin:
        """Return the tensor in the file's layout, which is NHWC for a feature map."""
        return self._add_transpose(self.check_unbatched(x).pin, TO_NHWC, TO_NCHW) if x.is_nchw else x.pin

    def to_int64(self, x: TfTensor) -> Pin:
        """Cast indices to int64, which ONNX's operators take where TensorFlow's take int32."""
        return self.add_aux(ops.Cast(np.dtype(np.int64)), self.to_nhwc(x))

    def check_unbatched(self, x: TfTensor) -> TfTensor:
        """Return `x`, which must not have a deferred SpaceToBatchND."""
        require(x.block_shape == (1, 1), "only a convolution may follow SpaceToBatchND before BatchToSpaceND")
        return x

    def register_name(self, name: str, x: TfTensor) -> None:
        """Expose `x` under `name`, in the file's layout. The transpose runs only if `name` is requested."""
        if x.block_shape == (1, 1):
            self.graph.names[name] = self.to_nhwc(x)

    def run_translator(
        self, translate: "TfTranslator", inputs: Sequence[TfTensor | None], attributes: Mapping[str, Any]
    ) -> list[TfTensor]:
        data_format = attributes.get("data_format", "NHWC")
        require(
            data_format == "NHWC",
            f"data_format {data_format} is unsupported; export the model in NHWC or NCHW",
        )
        try:
            bound = inspect.signature(translate).bind(self, *inputs, **attributes)
        except TypeError as error:
            raise Error(f"the {len(inputs)} inputs and the attributes are invalid: {error}") from None
        result = translate(*bound.args, **bound.kwargs)
        return result if isinstance(result, list) else [result]

    def add_custom(
        self, op_type: str, inputs: Sequence[TfTensor], params: dict[str, Any], count: int
    ) -> list[TfTensor]:
        """Add a custom layer. As in OpenCV, it gets feature maps in NCHW, and constant inputs as blobs."""
        blobs = [x.get_constant("input") for x in inputs if x.is_constant]
        data = [self.check_unbatched(x) for x in inputs if not x.is_constant]
        pin = self.add(custom.make_custom_operator(op_type, params, blobs, count), *(x.pin for x in data))
        return [TfTensor(output, any(x.is_nchw for x in data)) for output in pin.layer.outputs]

    def _add_transpose(self, x: Pin, perm: tuple[int, ...], inverse: tuple[int, ...]) -> Pin:
        if (x, perm) not in self._transposes:
            y = self.add_aux(ops.Transpose(perm), x)
            self._transposes[x, perm] = y
            self._transposes[y, inverse] = x
        return self._transposes[x, perm]


TfTranslator: TypeAlias = Callable[..., TfTensor | list[TfTensor]]
T = TypeVar("T", bound=TfTranslator)

TRANSLATIONS: dict[str, TfTranslator] = {}
"""The translators, by TensorFlow's operator names."""


def translates(*types: str) -> Callable[[T], T]:
    def register(translate: T) -> T:
        TRANSLATIONS.update(dict.fromkeys(types, translate))
        return translate

    return register
