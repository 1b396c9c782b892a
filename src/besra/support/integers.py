"""Rounding of sizes."""


def next_power_of_two(value: int) -> int:
    """Return the smallest power of two that is at least `value`.

    >>> [next_power_of_two(x) for x in (0, 1, 5, 8)]
    [1, 1, 8, 8]
    """
    return 1 << max(value - 1, 0).bit_length()
