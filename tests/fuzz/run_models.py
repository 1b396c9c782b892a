"""Damaged models, recipes and labels, each of which must either run or raise `besra.Error`.

    python -m tests.fuzz.run_models KIND FIRST STOP [--threads N] [--device NAME]

A case is determined by its seed. Cases run in a child process with memory and time limits, so a crash or a
hang is reported like any other failure. A single case runs in this process, and shows its traceback.
"""

import argparse
import faulthandler
import json
import os
import re
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path
from random import Random
from unittest import mock

import numpy as np

import besra
from tests.fuzz.detectors import build_detector_fuzzer, build_object_detection_fuzzer, build_recipe_fuzzer
from tests.fuzz.models import FORMATS
from tests.fuzz.mutations import mutate_bytes
from tests.support.small_detectors import write_files

MEMORY_BYTES = 2**31
HUGE_ELEMENTS = MEMORY_BYTES // 16
"""This many floats, with the three copies that compilation may make, reach the memory limit."""

TIMEOUT_SECONDS = 5
"""CPU time, so that a busy machine does not look like a hang."""

GPU_LIMIT_FACTOR = 8
"""Both limits are this much higher for a GPU, whose driver compiles in the same process."""

PASSING_OUTCOMES = ("ran", "refused", "over the limit")
FRAME = np.random.default_rng(0).integers(0, 256, (50, 70, 3), np.uint8)


def run_network(paths, **keywords):
    network = besra.load(*paths, **keywords)
    network.run(network.example_inputs())


def run_on_frame(paths, **keywords):
    besra.load(*paths, **keywords).run(FRAME[None])


def run_detector(paths, **keywords):
    """Also assert the documented invariants of the detections."""
    detections = besra.Detector(*paths, confidence=0.25, max_detections=50, **keywords)(FRAME)
    if detections.xywhr is None:  # an oriented box is not clipped
        assert ((detections.xyxy >= 0) & (detections.xyxy <= (70, 50) * 2)).all(), "a box is not in the frame"
    assert not np.isnan(detections.xyxy).any(), "a box is NaN"
    assert detections.mask is None or detections.mask.shape == (len(detections), 50, 70), "a mask is missing"
    assert (detections.confidence > 0.25).all() and len(detections) <= 50, "a box should have been dropped"
    assert (detections.confidence[:-1] >= detections.confidence[1:]).all(), "the best is not first"
    assert not detections.labels or (detections.class_id >= 0).all(), "a label is counted from the end"
    json.dumps(detections.records(), allow_nan=False, ensure_ascii=False).encode()


KINDS = {name: (files, run_network) for name, files in FORMATS.items()} | {
    "object-detection-api": (build_object_detection_fuzzer, run_on_frame),
    "detector": (build_detector_fuzzer, run_detector),
    "recipe": (build_recipe_fuzzer, run_detector),
}


def run_case(generate, run, directory, seed):
    random = Random(seed)
    files = generate(random)
    if random.random() < 0.25:
        name = random.choice(list(files))
        files[name] = mutate_bytes(files[name], random)
    paths, keywords = write_files(directory, files)
    try:
        run(paths, **keywords)
    except besra.Error as error:
        if not isinstance(error.__cause__, MemoryError):
            return "refused"
        # Only buffers whose sizes have passed besra's limits may exhaust the memory.
        if traceback.extract_tb(error.__cause__.__traceback__)[-1].name in ("allocate", "example_inputs"):
            return "over the limit"
        traceback.clear_frames(error.__cause__.__traceback__)
        if _has_huge_tensor(partial(run, paths, **keywords)):
            return "over the limit"
        raise error.__cause__ from None
    return "ran"


def _has_huge_tensor(run):
    """besra's limits are far above RLIMIT_AS, so test whether a scaled-down limit refuses the model."""
    with mock.patch("besra.graph.graph.MAX_ELEMENTS", HUGE_ELEMENTS):
        try:
            run()
        except besra.Error as error:
            return f"over {HUGE_ELEMENTS} elements" in str(error)
    return False


def _describe_failure(error):
    frames = traceback.extract_tb(error.__traceback__)
    last = ([x for x in frames if "/besra/" in x.filename] or frames)[-1]
    location = f"{last.filename.rpartition('/besra/')[2]}:{last.lineno}"
    return f"{type(error).__name__} at {location}\t{str(error)[:100]!r}"


def _run_cases(case, directory, seeds, seconds, log):
    faulthandler.enable(trace := (directory / "trace").open("w"))
    faulthandler.register(signal.SIGPROF, trace, chain=True)
    for seed in seeds:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            outcome = case(seed)
        except Exception as error:
            outcome = _describe_failure(error)
        print(outcome, file=log, flush=True)


def iterate_outcomes(case, directory, seeds, seconds):
    """Yield (seed, outcome) for each case. A child process that dies is replaced."""
    while seeds:
        read_fd, write_fd = os.pipe()
        if not (child := os.fork()):
            try:
                _run_cases(case, directory, seeds, seconds, os.fdopen(write_fd, "w"))
            finally:
                os._exit(0)
        os.close(write_fd)
        with os.fdopen(read_fd) as log:
            for line in log:
                yield seeds[0], line.rstrip("\n")
                seeds = seeds[1:]
        _, status = os.waitpid(child, 0)
        if seeds:
            locations = re.findall(r'/besra/(\S+)", line (\d+)', (directory / "trace").read_text())
            termination = "hang" if os.WTERMSIG(status) == signal.SIGPROF else f"crash {os.WTERMSIG(status)}"
            yield seeds[0], f"{termination} at {' < '.join(map(':'.join, locations[:3]))}"
            seeds = seeds[1:]


def main(kind, first, stop, threads, device):
    import resource  # which Windows lacks

    limit_factor = 1 if device == "cpu" else GPU_LIMIT_FACTOR
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES * limit_factor,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    warnings.simplefilter("ignore", RuntimeWarning)
    with tempfile.TemporaryDirectory() as path:
        os.environ.setdefault("BESRA_CACHE_DIR", f"{path}/cache")
        directory, seeds = Path(path), range(first, stop)
        files, run = KINDS[kind]
        case = partial(run_case, files(directory), partial(run, threads=threads, device=device), directory)
        if len(seeds) == 1:
            print(case(first))
            return 0
        counts, failures, messages = Counter(), defaultdict(list), {}
        for seed, outcome in iterate_outcomes(case, directory, seeds, TIMEOUT_SECONDS * limit_factor):
            cause, _, message = outcome.partition("\t")
            counts[cause if cause in PASSING_OUTCOMES else "failed"] += 1
            if cause not in PASSING_OUTCOMES:
                failures[cause].append(seed)
                messages.setdefault(cause, message)
    for cause, failed_seeds in sorted(failures.items()):
        print(f"{cause} {messages[cause]}: {len(failed_seeds)} cases, {failed_seeds[:5]}")
    print(f"{kind}: {counts.total()} cases, {dict(counts)}")
    return int(bool(failures))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("first", type=int)
    parser.add_argument("stop", type=int)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    sys.exit(main(**vars(parser.parse_args())))
