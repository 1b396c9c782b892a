"""besra profile"""

import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from besra import Detector, Error, load
from besra.cli.options import DetectorOptions
from besra.detect.predictors import HostTiming
from besra.devices import open_device
from besra.media.frames import as_frame
from besra.runtime.plan import LayerInfo
from besra.support.console import escape_unprintable, print_table
from besra.support.validation import require_positive_int


def profile_model(
    model: Path, *, image: Path | None = None, runs: int = 30, options: DetectorOptions | None = None
) -> None:
    """Divide a call's time among its steps, and compare each layer's FLOP rate with one core's peak.

    Parameters
    ----------
    model
        A detector. Any other network is timed on zeros of its declared shape.
    image
        The input image. By default a blank 1280x720 frame.
    runs
        The number of runs. Each step's minimum time is shown. Decoding the image is excluded.
    """
    from besra.devices.cpu.peak import measure_peak_flops

    require_positive_int("--runs", runs)
    options = options or DetectorOptions()
    run, time_layers = _open_model(model, image, options)
    steps = time_layers(runs)
    call_seconds = min(timeit.repeat(run, number=1, repeat=runs))
    peak = measure_peak_flops(open_device().target)
    shares, overhead = _apportion_call(steps, call_seconds)
    total = LayerInfo("one call", "", (), sum(layer.flops for layer, _ in steps))
    serial_seconds = sum(seconds for _, seconds in steps)
    entries = [*steps, (LayerInfo("other overhead", "", (), 0), overhead), (total, serial_seconds)]
    rows = [
        [
            layer.name,
            layer.operator,
            "x".join(map(str, layer.shape)),
            f"{1e3 * share:.3f}",
            f"{share / call_seconds:.1%}",
            _format_utilization(layer.flops / seconds / peak) if layer.flops and seconds else "",
        ]
        for (layer, seconds), share in zip(entries, [*shares, overhead, call_seconds], strict=True)
    ]
    print_table([["layer", "operator", "output", "ms", "of time", "of peak"], *rows], "<<<>>>")
    print(
        f"\nOne call takes {1e3 * call_seconds:.3f} ms. The peak is {peak / 1e9:.0f} GFLOP/s for each core."
    )
    if serial_seconds > call_seconds:
        print(f"Run one at a time, the rows take {1e3 * serial_seconds:.3f} ms; they are scaled to the call.")


def _apportion_call(steps: list[tuple[LayerInfo, float]], call_seconds: float) -> tuple[list[float], float]:
    """Return each step's part of `call_seconds`, and the remainder.

    Native layers are timed one at a time on one thread, but overlap in a call. If they exceed the time that
    the host's steps leave, they are scaled to fit it.
    """
    seconds = np.array([seconds for _, seconds in steps], float)
    is_host = np.array([isinstance(x, HostTiming) or x.operator.endswith("NumPy") for x, _ in steps], bool)
    remainder = call_seconds
    for mask in (is_host, ~is_host):
        if seconds[mask].sum() > remainder:
            seconds[mask] *= remainder / seconds[mask].sum()
        remainder = max(0.0, remainder - seconds[mask].sum())
    return seconds.tolist(), remainder


def _format_utilization(utilization: float) -> str:
    """No precision reaches 10 times the float32 peak, so such a layer has skipped most of its rows."""
    return f"{utilization:.0%}" if utilization < 10 else "skipped"


def _open_model(
    model: Path, image: Path | None, options: DetectorOptions
) -> tuple[Callable[[], object], Callable[[int], list[tuple[LayerInfo, float]]]]:
    """Return a function that runs the model once, and one that profiles it."""
    try:
        detector: Detector = options.create_detector(model)
    except Error as error:
        keywords = {key: getattr(options, key) for key in ("config", "device", "precision", "threads")}
        if image or options != DetectorOptions(**keywords):  # other flags imply a detector
            raise
        network = load(model, **keywords)
        print(f"Only the network is timed, since {escape_unprintable(error)}\n")
        inputs = network.example_inputs()
        return partial(network.run, inputs), partial(network.profile, inputs)
    frame = as_frame(image, "bgr", "bgr").as_bgr() if image else np.zeros((720, 1280, 3), np.uint8)
    return partial(detector, frame), partial(detector.profile, frame)
