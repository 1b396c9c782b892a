"""`besra detect` on a video and a directory, beside a tuned script. The target is 1.7 times its frame rate.

Both are complete processes on all cores, and write JSON Lines. The script decodes and detects in a thread
pool with single-threaded ONNX Runtime, which is faster than its intra-op threads.
"""

import json
import os
import subprocess
import sys
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from timing import SHARED, print_times, time_interleaved

CASES = [
    x for x in json.loads((SHARED / "models/suite.json").read_text()) if x["name"] in ("yolox", "yolov8n")
]
SOURCES = [SHARED / "images/video/768x576.avi", SHARED / "images/coco128/images"]


def run_script(case, source):
    import cv2
    from yolox_peer import open_session

    sys.path.append(str(SHARED / "yardstick"))
    import pipelines

    cv2.setNumThreads(1)
    session, core_count, pending = (
        open_session(SHARED / "models" / case["files"][0], threads=1),
        os.cpu_count(),
        deque(),
    )

    def detect(item):
        frame = cv2.imread(str(item)) if isinstance(item, Path) else item
        return (
            pipelines.detect(lambda blob: {"": session.run(None, {"images": blob})[0]}, frame, case)
            .round(2)
            .tolist()
        )

    def read_frames():
        capture = cv2.VideoCapture(str(source))
        while (frame := capture.read()[1]) is not None:
            yield frame

    with ThreadPoolExecutor(core_count) as pool:
        for item in sorted(source.iterdir()) if source.is_dir() else read_frames():
            pending.append(pool.submit(detect, item))
            if len(pending) > 2 * core_count:
                print(json.dumps(pending.popleft().result()))
        print(*(json.dumps(x.result()) for x in pending), sep="\n")


def build_command(*arguments):
    return partial(
        subprocess.run, [sys.executable, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL
    )


if sys.argv[1:]:
    run_script(CASES[int(sys.argv[1])], Path(sys.argv[2]))
else:
    for index, case in enumerate(CASES):
        flags = [
            "--model",
            SHARED / "models" / case["files"][0],
            "--confidence",
            case["confidence"],
            "--iou",
            case["iou"],
        ]
        for source in SOURCES:
            besra_engine = build_command("-m", "besra", "detect", source, *flags, "--format", "jsonl")
            print_times(
                f"{case['name']} on {source.name}",
                time_interleaved(
                    {"script": build_command(__file__, index, source), "besra": besra_engine}, round_count=4
                ),
            )
