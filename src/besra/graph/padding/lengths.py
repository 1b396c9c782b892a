"""Symbolic lengths: linear expressions over run-time integers, each of which has static bounds.

The upper bound of a length is its axis's capacity. Equal expressions prove that two axes have equal lengths.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import TypeAlias

from besra.graph.graph import Pin

Length: TypeAlias = "int | LinearExpression"


@dataclass(frozen=True, order=True)
class RuntimeInteger:
    """The value of the int64 scalar `pin`, which is in [low, high]."""

    pin: Pin
    low: int
    high: int
    limits: tuple[Length, ...] = field(default=(), compare=False)
    """Lengths that it never exceeds, such as the operands of a minimum."""


@dataclass(frozen=True)
class LinearExpression:
    """`offset` plus the sum of each integer of `terms` times its coefficient. It is never a constant."""

    terms: tuple[tuple[RuntimeInteger, int], ...]
    offset: int = 0

    def __add__(self, other: Length) -> Length:
        if isinstance(other, int):
            return LinearExpression(self.terms, self.offset + other)
        coefficients = Counter(dict(self.terms))
        coefficients.update(dict(other.terms))
        terms = tuple(sorted(term for term in coefficients.items() if term[1]))
        return LinearExpression(terms, self.offset + other.offset) if terms else self.offset + other.offset

    def __mul__(self, factor: int) -> Length:
        terms = tuple((x, coefficient * factor) for x, coefficient in self.terms)
        return LinearExpression(terms, self.offset * factor) if factor else 0

    def __sub__(self, other: Length) -> Length:
        return self + other * -1

    def __rsub__(self, other: int) -> Length:
        return self * -1 + other

    __radd__, __rmul__ = __add__, __mul__


def create_length(pin: Pin, low: int, high: int, limits: tuple[Length, ...] = ()) -> Length:
    """Return the value of the int64 scalar `pin`, which must be in [low, high]."""
    if pin.value is not None:
        return pin.value.item()
    return low if low == high else LinearExpression(((RuntimeInteger(pin, low, high, limits), 1),))


def get_upper_bound(x: Length) -> int:
    if isinstance(x, int):
        return x
    return x.offset + sum(max(term.low * factor, term.high * factor) for term, factor in x.terms)


def get_lower_bound(x: Length) -> int:
    return -get_upper_bound(x * -1)


def is_at_most(a: Length, b: Length) -> bool:
    """Return whether a <= b is provable."""
    match a:
        case LinearExpression([(RuntimeInteger(limits=limits), 1)], offset) if b - offset in limits:
            return True
    return get_upper_bound(a - b) <= 0


def divide_exactly(a: Length, b: Length) -> "Length | None":
    """Return a / b if it is provably an integer, or else None."""
    if isinstance(b, LinearExpression):
        quotient = a.terms[0][1] // b.terms[0][1] if isinstance(a, LinearExpression) else 0
        return quotient if b * quotient == a else None
    if not b:
        return None
    if isinstance(a, int):
        return None if a % b else a // b
    expression = LinearExpression(tuple((x, factor // b) for x, factor in a.terms), a.offset // b)
    return expression if expression * b == a else None
