"""The driver for all rewrites of a static graph, which is one whose shapes are inferred.

It copies the graph in execution order, and applies the rules to each copied layer. A rule matches a pattern
that ends at that layer, and has three possible outcomes:

- it returns None if the pattern does not match;
- it raises `RuleDeclined` if the pattern matches but a precondition fails. The driver logs the reason at
  DEBUG level on the logger `besra.graph.passes`, and tries the next rule;
- it adds layers, and returns the pins that replace the layer's outputs.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias

from besra.graph.graph import Graph, Layer, Pin
from besra.graph.operator import Constant, TensorInfo

Replacement: TypeAlias = Pin | Sequence[Pin] | None
RewriteRule: TypeAlias = Callable[["Rewriter", Layer], Replacement]
KeyFunction: TypeAlias = Callable[[Layer], Hashable]

_logger = logging.getLogger("besra.graph.passes")


class RuleDeclined(Exception):
    """A rule's pattern matched, but the rewrite would be invalid or unprofitable. The message says why."""


def decline_unless(condition: object, reason: str) -> None:
    """Raise `RuleDeclined` unless `condition` holds. Pass a constant `reason`, which costs no formatting."""
    if not condition:
        raise RuleDeclined(reason)


class Rewriter(Graph):
    """The output graph of a rewrite while it is being built."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph.source, graph.metadata)
        self.source_layers = graph.get_required_layers()
        self.source_layer = self.layers[0]
        """The layer of the source graph whose copy is being matched."""
        self.use_counts: Counter[Pin] = Counter()
        """Includes the uses by layers that are not copied yet."""
        self.merged: dict[object, Pin] = {}
        """A memo for rules that replace several source layers with one."""
        self._groups: dict[KeyFunction, dict[Hashable, list[Layer]]] = {}

    def get_layers_with_same_key(self, get_key: KeyFunction) -> list[Layer]:
        """Return the source layers, earlier and later, whose key equals that of `source_layer`."""
        if get_key not in self._groups:
            self._groups[get_key] = defaultdict(list)
            for layer in self.source_layers:
                self._groups[get_key][get_key(layer)].append(layer)
        return self._groups[get_key][get_key(self.source_layer)]

    def has_single_use(self, pin: Pin) -> bool:
        """Return whether `pin` has no second consumer, counting later layers and the network outputs."""
        return self.use_counts[pin] <= 1

    def copy_constant(self, tensor: TensorInfo) -> Pin:
        assert tensor.value is not None
        return self._append_layer(Layer(len(self.layers), "constant", Constant(tensor.value), (), (tensor,)))

    def copy_layer(self, layer: Layer, slots: Sequence[Pin | None]) -> Layer:
        """Add `layer` with `slots` as its inputs. Shape inference runs only if their types differ."""
        if all(map(_has_same_type, layer.inputs, filter(None, slots))):
            copy = Layer(len(self.layers), layer.name, layer.op, tuple(slots), layer.tensors)
            return self._append_layer(copy).layer
        return self.add(layer.op, *slots, name=layer.name).layer

    def _make_layer_name(self, name: str) -> str:
        return name  # every replacement keeps the source layer's name, for profiles


def rewrite_graph(graph: Graph, *rules: RewriteRule) -> Graph:
    """Return a copy of `graph` in which each layer is replaced by the first rule that applies to it."""
    rewriter, use_counts = Rewriter(graph), graph.count_uses()
    copies: dict[Pin, Pin] = {}

    def replace_pin(old: Pin, new: Pin) -> None:
        copies[old] = new
        rewriter.use_counts[new] += use_counts[old]

    def copy_pin(pin: Pin) -> Pin:
        return copies[pin] if pin.value is None else rewriter.copy_constant(pin.tensor)

    for name in graph.inputs:
        pin = graph.get_input_pin(name)
        replace_pin(pin, rewriter.add_static_input(name, pin.tensor))
    for layer in rewriter.source_layers:
        rewriter.source_layer = layer
        added = rewriter.copy_layer(layer, [pin and copy_pin(pin) for pin in layer.slots])
        # Rules need static shapes, which a layer with data-dependent shapes lacks.
        outputs = _apply_rules(rewriter, added, rules if layer.tensors else ())
        for old, new in zip(layer.outputs, outputs, strict=True):
            assert not layer.tensors or new.shape == old.shape, f"a rule changed the shape of {layer}"
            replace_pin(old, new)
    for name, pin in graph.outputs.items():
        rewriter.output(name, copy_pin(pin))
    return rewriter


def _has_same_type(old: Pin, new: Pin) -> bool:
    """Return whether shape inference and constant folding cannot distinguish the two pins."""
    if not (old.layer.tensors and new.layer.tensors):
        return False
    a, b = old.tensor, new.tensor
    return a.value is b.value and (a.shape, a.dtype, a.dynamic_axis) == (b.shape, b.dtype, b.dynamic_axis)


def _apply_rules(rewriter: Rewriter, layer: Layer, rules: Sequence[RewriteRule]) -> Sequence[Pin]:
    for rule in rules:
        try:
            if replacement := rule(rewriter, layer):
                return [replacement] if isinstance(replacement, Pin) else replacement
        except RuleDeclined as reason:
            _logger.debug("%s declined %r: %s", rule.__name__, layer, str(reason))
    return layer.outputs
