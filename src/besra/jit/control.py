"""Run-time control flow. Python's own `for` and `if` are evaluated during tracing."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import zip_longest
from typing import TypeVar

from besra.jit.ir import Node, Op
from besra.jit.values import Operand, Value, Variable, as_value, current_block, emit, unify_types

Item = TypeVar("Item")


@contextmanager
def emit_into(block: list[Node]) -> Iterator[None]:
    token = current_block.set(block)
    try:
        yield
    finally:
        current_block.reset(token)


def when(condition: Value) -> AbstractContextManager[None]:
    """Emit an `if` statement: `with when(x > 0):`."""
    return emit_into(emit(Op.IF, None, as_value(condition)).body)


def else_() -> AbstractContextManager[None]:
    """Emit the `else` branch of the preceding `when`."""
    last = current_block.get()[-1]
    assert last.op == Op.IF, "else_() must directly follow a when() block"
    return emit_into(last.else_body)


def break_() -> None:
    """Emit a `break` out of the innermost loop."""
    emit(Op.BREAK)


@contextmanager
def while_(condition: Callable[[], Value]) -> Iterator[None]:
    """Emit a `while` loop: `with while_(lambda: x > 0):`."""
    with emit_into(emit(Op.LOOP).body):
        with when(~condition()):
            break_()
        yield


def loop(start: Operand, stop: "Operand | None" = None, step: Operand = 1) -> Iterator[Value]:
    """Emit a counted loop, like `range`: `for i in loop(n):`. `step` must be positive."""
    first, limit = unify_types(0, start) if stop is None else unify_types(start, stop)
    index = Variable(first)
    with while_(lambda: index < limit):
        yield index.get()
        index += step


def interleave(items: Iterable[Item]) -> Iterator[Item]:
    """Iterate over `items`, and emit the iterations' instructions in round-robin order.

    This hides the latency of long dependency chains, which would fill a CPU's instruction scheduler. The
    iterations must not depend on each other.
    """
    blocks: list[list[Node]] = []
    for item in items:
        blocks.append([])
        with emit_into(blocks[-1]):
            yield item
    current_block.get().extend(node for nodes in zip_longest(*blocks) for node in nodes if node)
