"""A merge sort of distinct keys, in which each thread finds the rank of one key."""

from collections.abc import Callable

from besra.jit import Value, Variable, else_, loop, minimum, when, while_

MERGE_FAN_IN = 128
"""The number of sorted runs that one pass merges into one. Two passes sort a typical detector's anchors."""


def find_lower_bound(load_key: Callable[[Value], Value], length: Value, key: Value) -> Value:
    """Return how many of `length` sorted keys are less than `key`, by binary search."""
    low, high = Variable(0), Variable(length)
    with while_(lambda: low < high):
        middle = low + high >> 1
        with when(load_key(middle) < key):
            low.set(middle + 1)
        with else_():
            high.set(middle)
    return low.get()


def compute_merged_rank(
    load_key: Callable[[Value], Value], count: Value, index: Value, run_length: Value
) -> Value:
    """Return the index of a key after one pass: the sum of its ranks in the runs that are merged with it."""
    first = index & -(run_length * MERGE_FAN_IN)
    key, rank = load_key(index), Variable(first)
    for start in loop(first, minimum(first + run_length * MERGE_FAN_IN, count), run_length):
        rank += find_lower_bound(lambda i: load_key(start + i), minimum(run_length, count - start), key)
    return rank.get()
