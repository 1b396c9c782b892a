"""The steps that no rule adds: NumPy fallbacks, and copies into the caller's output arrays."""

from dataclasses import replace

from besra.compiler.lowering.context import Lowering
from besra.compiler.lowering.loops import ELEMENT_TYPES
from besra.compiler.steps import HostStep
from besra.compiler.views import BlockedView, StridedView
from besra.graph import Layer, Pin
from besra.graph.operators import Identity


def lower_on_host(lowering: Lowering, layer: Layer) -> list[StridedView]:
    operands = [
        pin and (lowering.make_contiguous(lowering.views[pin]) if pin.value is None else pin.value)
        for pin in layer.slots
    ]
    results = lowering.allocate_outputs()
    lowering.steps.append(HostStep(layer, operands, results))
    return results


def store_output(lowering: Lowering, pin: Pin, symbols: list[str]) -> None:
    """Write `pin` to the array of each symbol, without a copy if the array can replace its buffer."""
    for symbol in symbols:
        view = lowering.get_view(pin)
        if isinstance(view, StridedView) and view.is_contiguous and view.is_relocatable:
            view.address.buffer.symbol = symbol
            continue
        output = StridedView.allocate(pin.shape, pin.tensor.dtype, symbol=symbol)
        if isinstance(view, BlockedView) or view.dtype in ELEMENT_TYPES:
            lowering.emit_copy(view, output)
        else:
            lowering.steps.append(HostStep(replace(pin.layer, op=Identity()), [view], [output]))
