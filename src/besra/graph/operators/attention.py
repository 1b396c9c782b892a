"""Attention and Einsum, expanded to matrix multiplications."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from besra.errors import require
from besra.graph.graph import Adder, Pin, check_constant_size
from besra.graph.operator import FLOAT, Composite
from besra.graph.operators.composites import add_reshape
from besra.graph.operators.elementwise import Add, Div, Mul, Tanh, Where
from besra.graph.operators.logic import Equal
from besra.graph.operators.movement import Gather, Transpose
from besra.graph.operators.reductions import MatMul, ReduceMax, ReduceSum, Softmax
from besra.graph.operators.resampling import Pad

_ZERO, _MASKED = np.float32(0), np.float32(-np.inf)
_SWAP_HEAD_AXIS = Transpose((0, 2, 1, 3))
_TERM_PATTERN = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"


@dataclass(frozen=True)
class Attention(Composite):
    """Inputs are [batch, head, token, channel], or [batch, token, channel] with head counts as attributes."""

    q_num_heads: int = 0
    kv_num_heads: int = 0
    scale: float | None = None
    softcap: float = 0.0
    is_causal: bool = False

    def expand(self, add: Adder, q: Pin, k: Pin, v: Pin, mask: Pin | None = None) -> Pin:
        queries = _split_heads(add, q, self.q_num_heads)
        by_head = (_split_heads(add, x, self.kv_num_heads) for x in (k, v))
        keys, values = (_repeat_heads(add, x, queries.shape[1]) for x in by_head)
        scale = queries.shape[-1] ** -0.5 if self.scale is None else self.scale
        scores = add(MatMul(), add(Mul(), queries, np.float32(scale)), add(Transpose((0, 1, 3, 2)), keys))
        if cap := np.float32(max(self.softcap, 0)):
            scores = add(Mul(), add(Tanh(), add(Div(), scores, cap)), cap)
        y = add(MatMul(), self._add_softmax(add, scores, mask), values)
        if len(q.shape) == 4:
            return y
        return add_reshape(add, add(_SWAP_HEAD_AXIS, y), (*q.shape[:2], y.shape[1] * y.shape[3]))

    def _add_softmax(self, add: Adder, scores: Pin, mask: Pin | None) -> Pin:
        causal_bias = None
        if self.is_causal:
            check_constant_size(scores.shape[2:], source_size=0)
            causal_bias = np.triu(np.full(scores.shape[2:], _MASKED), 1)
        if not mask:
            return add(Softmax(), scores if causal_bias is None else add(Add(), scores, causal_bias))
        bias = mask if mask.tensor.dtype == FLOAT else add(Where(), mask, _ZERO, _MASKED)
        if bias.shape and (missing := scores.shape[-1] - bias.shape[-1]) > 0:
            bias = add(Pad(), bias, np.array([0, missing]), _MASKED, np.array([-1]))
        bias = bias if causal_bias is None else add(Add(), bias, causal_bias)
        is_row_masked = add(Equal(), add(ReduceMax((-1,)), bias), _MASKED)
        return add(Where(), is_row_masked, _ZERO, add(Softmax(), add(Add(), scores, bias)))


def _split_heads(add: Adder, x: Pin, head_count: int) -> Pin:
    is_valid = len(x.shape) == 4 or (len(x.shape) == 3 and head_count > 0 and x.shape[2] % head_count == 0)
    require(is_valid and all(x.shape), f"input {list(x.shape)} does not divide into {head_count} heads")
    if len(x.shape) == 4:
        return x
    return add(_SWAP_HEAD_AXIS, add_reshape(add, x, (*x.shape[:2], head_count, x.shape[2] // head_count)))


def _repeat_heads(add: Adder, x: Pin, head_count: int) -> Pin:
    """Repeat key or value heads for grouped-query attention, where adjacent query heads share one."""
    group_size, remainder = divmod(head_count, x.shape[1])
    require(not remainder, f"{head_count} query heads cannot share {x.shape[1]} key heads")
    return x if group_size == 1 else add(Gather(1), x, np.arange(head_count) // group_size)


class _EinsumTerm(NamedTuple):
    pin: Pin
    labels: str

    def get_shape(self, labels: Sequence[str]) -> list[int]:
        return [self.pin.shape[self.labels.index(label)] for label in labels]

    def take_diagonals(self, add: Adder) -> "_EinsumTerm":
        """Merge the axes that share a label, by gathering from the flattened tensor."""
        labels, shape = "".join(dict.fromkeys(self.labels)), self.pin.shape
        if labels == self.labels:
            return self
        require(self.get_shape(self.labels) == list(shape), f"a diagonal of {list(shape)} is not square")
        check_constant_size(self.get_shape(labels), 0)
        coordinates = dict(zip(labels, np.indices(self.get_shape(labels), sparse=True), strict=True))
        indices = np.ravel_multi_index([coordinates[label] for label in self.labels], shape)
        return _EinsumTerm(add(Gather(), add_reshape(add, self.pin, (-1,)), indices), labels)

    def reduce_to(self, add: Adder, kept: Collection[str]) -> "_EinsumTerm":
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in kept)
        labels = "".join(label for label in self.labels if label in kept)
        return _EinsumTerm(add(ReduceSum(axes, keepdims=False), self.pin), labels) if axes else self

    def transpose_to(self, add: Adder, labels: Sequence[str]) -> Pin:
        return add(Transpose(tuple(map(self.labels.index, labels))), self.pin)

    def to_matrices(self, add: Adder, batch: list[str], rows: list[str], columns: list[str]) -> Pin:
        shape = (*self.get_shape(batch), math.prod(self.get_shape(rows)), math.prod(self.get_shape(columns)))
        return add_reshape(add, self.transpose_to(add, batch + rows + columns), shape)


@dataclass(frozen=True)
class Einsum(Composite):
    equation: str

    def expand(self, add: Adder, *inputs: Pin) -> Pin:
        terms, result = self._parse_equation(inputs)
        total, *others = (term.take_diagonals(add) for term in terms)
        while others:
            term, *others = others
            total = _contract_terms(add, total, term, result + "".join(other.labels for other in others))
        return total.reduce_to(add, result).transpose_to(add, result)

    def _parse_equation(self, inputs: Sequence[Pin]) -> tuple[list[_EinsumTerm], str]:
        equation = self.equation.replace(" ", "")
        left, arrow, right = equation.partition("->")
        message = f"equation {equation!r} does not match the input shapes {[list(x.shape) for x in inputs]}"
        is_valid = re.fullmatch(f"{_TERM_PATTERN}(,{_TERM_PATTERN})*(->{_TERM_PATTERN})?", equation)
        require(is_valid and left.count(",") + 1 == len(inputs), message)
        terms = []
        for x, subscripts in zip(inputs, left.split(","), strict=True):
            labels = subscripts.replace("...", _make_ellipsis_labels(len(x.shape) - len(subscripts) + 3))
            require(len(labels) == len(x.shape), message)
            terms.append(_EinsumTerm(x, labels))
        counts = Counter("".join(term.labels for term in terms))
        unique = "".join(sorted(label for label in counts if counts[label] == 1 and label.isascii()))
        ellipsis = _make_ellipsis_labels(len(counts.keys() - set(left)))
        result = (right if arrow else "..." + unique).replace("...", ellipsis)
        require(len(counts.keys() & set(result)) == len(result), message)
        return terms, result


def _make_ellipsis_labels(count: int) -> str:
    """Return labels for the axes of an ellipsis, aligned from the right as in broadcasting."""
    return "".join(chr(0x100 + index) for index in reversed(range(count)))


def _contract_terms(add: Adder, a: _EinsumTerm, b: _EinsumTerm, kept: str) -> _EinsumTerm:
    a, b = a.reduce_to(add, kept + b.labels), b.reduce_to(add, kept + a.labels)
    batch = [label for label in a.labels if label in b.labels and label in kept]
    inner = [label for label in a.labels if label not in kept]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    require(a.get_shape(inner) == b.get_shape(inner), f"the inputs differ in length along {inner}")
    product = add(MatMul(), a.to_matrices(add, batch, rows, inner), b.to_matrices(add, batch, inner, columns))
    shape = (*product.shape[:-2], *a.get_shape(rows), *b.get_shape(columns))
    return _EinsumTerm(add_reshape(add, product, shape), "".join(batch + rows + columns))
