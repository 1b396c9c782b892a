"""Autotuning: selects the fastest implementation of each step that has several, by timing them.

A candidate first has to agree with the step's portable kernel, on random inputs. So a fast path that is
wrong on some GPU costs speed there, but produces no wrong result. Choices are cached for each GPU model.
"""

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from besra.compiler.gpu.scheduler import plan_launch
from besra.compiler.linker import Linker
from besra.compiler.memory_planner import Address, Buffer, get_buffers
from besra.compiler.steps import Alternatives, HostStep, OutputLocations, Step
from besra.devices import Symbol
from besra.devices.gpu.base import Gpu
from besra.devices.gpu.launcher import GpuLauncher
from besra.graph import Array
from besra.jit import Call
from besra.runtime import plan_cache
from besra.runtime.plan import ARENA, CONSTANTS

_MAX_RELATIVE_ERROR = 0.01
"""In the L2 norm. Rounding to float16 causes a twentieth of it, and a misplaced operand about 1."""
_NOISE_LENGTH = 65521  # a prime, so that channel blocks do not repeat each other
_TIMING_RUNS = 3
_CHAIN_LENGTH = 12
"""A timed run chains this many launches, so that it measures the latency of a layer between other layers."""


class _TuningTrial(NamedTuple):
    step: Step
    alternatives: Alternatives
    implementations: list[list[Call]]
    """The portable one is first."""


def tune_steps(steps: Sequence[Step | HostStep], device: Gpu) -> None:
    """Replace the `emit` of each step that has a better candidate."""
    tunable = _list_tunable_steps(steps)
    keys = [plan_cache.build_key("tuning", device.description, device.target, x.key) for _, x in tunable]
    choices = {key: plan_cache.read_metadata(key) for key in keys}
    trials = {}
    for key, (step, alternatives) in zip(keys, tunable, strict=True):
        if choices[key] is None and key not in trials:
            trials[key] = _TuningTrial(step, alternatives, _list_implementations(step, alternatives, device))
    # All at once, so that they compile in parallel.
    all_calls = (call for trial in trials.values() for calls in trial.implementations for call in calls)
    device.build_specializations({call.specialization for call in all_calls})
    for key, trial in trials.items():
        choices[key] = _run_trial(trial, device)
        plan_cache.write_metadata(key, choices[key])
    for key, (step, alternatives) in zip(keys, tunable, strict=True):
        if choices[key]:
            step.emit = lambda *_, emit=alternatives.emitters[choices[key] - 1]: emit()


def select_alternatives(steps: Sequence[Step | HostStep], index: int = 0) -> None:
    """Replace the `emit` of each step that has candidates with one of them, without validating it."""
    for step, alternatives in _list_tunable_steps(steps):
        selected = alternatives.emitters[index % len(alternatives.emitters)]
        step.emit = lambda *_, emit=selected: emit()


def _list_tunable_steps(steps: Sequence[Step | HostStep]) -> list[tuple[Step, Alternatives]]:
    return [(step, step.alternatives) for step in steps if isinstance(step, Step) and step.alternatives]


def _list_implementations(step: Step, alternatives: Alternatives, device: Gpu) -> list[list[Call]]:
    """Each includes the calls of the step's producer, unless it does not read their results."""
    producer = alternatives.producer
    prefix = [plan_launch(producer, call, device) for call in producer.emit_all_rows()] if producer else []
    implementations = []
    for calls in [step.emit_all_rows(), *(emit() for emit in alternatives.emitters)]:
        implementations.append([x.call for x in prefix if x.write_set & _find_buffers(calls)] + calls)
    return implementations


def _find_buffers(calls: Sequence[Call]) -> set[Buffer]:
    return {buffer for call in calls for argument in call.arguments for buffer in get_buffers(argument)}


def _run_trial(trial: _TuningTrial, device: Gpu) -> int:
    """Return the index of the fastest implementation that agrees with the portable one."""
    all_calls = [call for calls in trial.implementations for call in calls]
    linker, output = Linker([[[(trial.step, call) for call in all_calls]]], [1]), trial.alternatives.output
    linked = [list(map(linker.link_call, calls)) for calls in trial.implementations]
    stages = [[calls] for calls in linked] + [[calls * _CHAIN_LENGTH] for calls in linked]
    launcher = device.create_launcher(device.compile(stages, flush_denormals=True))
    launcher.bind_array(CONSTANTS, linker.pack_constants(device))
    noise = np.random.default_rng(0).uniform(-1, 1, _NOISE_LENGTH).astype(output.dtype)
    sizes = {x.symbol: x.size for x in _find_buffers(all_calls) if x.symbol} | {ARENA: linker.arena_bytes}
    for symbol, size in sizes.items():
        launcher.reserve(symbol, size)  # which applies the device's limit before the host allocates
        launcher.bind_array(symbol, np.resize(noise, size // noise.itemsize))
    if hint := trial.alternatives.length_hint:
        launcher.write(linker.link_address(hint), np.array([output.row_count], np.int64))

    base = linker.link_address(Address(output.buffer))
    expected, *results = (_sample_output(launcher, index, base, output) for index in range(len(linked)))
    tolerance = _MAX_RELATIVE_ERROR * np.linalg.norm(expected)
    valid = [i for i, actual in enumerate(results, 1) if np.linalg.norm(actual - expected) <= tolerance]
    return min([0, *valid], key=lambda index: _measure_seconds(launcher, len(linked) + index))


def _sample_output(launcher: GpuLauncher, stage: int, base: Symbol, output: OutputLocations) -> Array:
    """Run `stage`, and return a sample of each output column. Elements that it does not write are NaN."""
    launch, shape = launcher.prepare_launch(stage, stage + 1), (output.buffer.size // output.dtype.itemsize,)
    launcher.write(base, np.full(shape, np.nan, output.dtype))
    launch()
    # An odd step visits every position within a tile. The last row is in the partial one.
    rows = np.arange(output.row_count)[:: -(output.row_count // 1024 | 1)]
    offsets = np.add.outer(output.column_offsets, rows * output.row_stride)
    values = launcher.read(base, shape, output.dtype.str)[offsets]
    limit = np.finfo(output.dtype).max
    return values.clip(-limit, limit).astype(np.float64)


def _measure_seconds(launcher: GpuLauncher, stage: int) -> float:
    launch = launcher.prepare_launch(stage, stage + 1)

    def measure_once() -> float:
        begin = time.perf_counter()
        launch()
        launcher.synchronize()
        return time.perf_counter() - begin

    return min(measure_once() for _ in range(_TIMING_RUNS))
