"""Compares the speed of functions on a machine whose load varies."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar

ROUND_COUNT, TURN_SECONDS = 5, 0.12

_Key = TypeVar("_Key")


def time_turn(run: Callable[[], object], seconds: float = TURN_SECONDS) -> float:
    """Call `run` for at least `seconds`, and return the median time of a call."""
    times, stop = list[float](), time.perf_counter() + seconds
    while not times or time.perf_counter() < stop:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return sorted(times)[len(times) // 2]


def interleave_turns(
    turns: Mapping[_Key, Callable[[], float]], round_count: int = ROUND_COUNT
) -> dict[_Key, float]:
    """Return the minimum that each function returns. They alternate, so a change of load affects them all."""
    rounds = [{key: take_turn() for key, take_turn in turns.items()} for _ in range(round_count)]
    return {key: min(times[key] for times in rounds) for key in turns}


def time_interleaved(
    functions: Mapping[_Key, Callable[[], object]],
    round_count: int = ROUND_COUNT,
    seconds: float = TURN_SECONDS,
) -> dict[_Key, float]:
    """Return the seconds per call of each function, after a warm-up call: the median of its best turn."""
    for run in functions.values():
        run()
    return interleave_turns(
        {key: partial(time_turn, run, seconds) for key, run in functions.items()}, round_count
    )
