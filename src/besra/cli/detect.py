"""besra detect"""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from besra import Error
from besra.cli.options import DetectorOptions
from besra.cli.progress import show_progress
from besra.errors import require
from besra.support.console import print_error

_DEFAULT_MODEL_NOTICE = (
    "This is the built-in HOG people detector. For a neural one, pass --model yolox-nano, "
    "or another from `besra models`."
)


def detect_objects(
    sources: list[str],
    /,
    *,
    model: list[Path] | None = None,
    format: Literal["table", "jsonl", "csv", "coco", "yolo"] | None = None,
    output: Path | None = None,
    save_annotated: Path | None = None,
    save_crops: Path | None = None,
    stride: int = 1,
    resume: bool = False,
    ray: Annotated[list[str] | None, Parameter(consume_multiple=(0, 1), json_list=False)] = None,
    options: DetectorOptions | None = None,
) -> int:
    """Detect objects in images and videos.

    Parameters
    ----------
    sources
        Images, videos, directories, globs, stream URLs or camera indices.
    model
        A model name, file, directory or hf://OWNER/NAME, with any second file as --config; or a HOG
        model, which may be repeated. By default, a built-in HOG model detects upright people.
    format
        By default a table, unless --output ends in .jsonl, .csv or .json (COCO).
    output
        A file for the results, instead of standard output. For yolo and --ray, a directory.
    save_annotated
        A directory for copies of the images and videos with their detections drawn.
    save_crops
        A directory for the crop of each box, grouped by class.
    stride
        Process only every Nth frame of a video.
    resume
        Keep the results in --output, and process the remaining frames.
    ray
        Run on the Ray cluster at this address, or locally without one, and write Parquet.
    """
    options = options or DetectorOptions()
    exit_status = 0

    def on_error(error: Error) -> None:
        nonlocal exit_status
        exit_status = 1
        print_error(error)

    if not model:
        print(_DEFAULT_MODEL_NOTICE, file=sys.stderr)
    keywords: dict[str, Any] = {"stride": stride, "resume": resume, "on_error": on_error}
    if ray is not None:
        require(output, "--ray needs a directory as --output")
        require(not (format or save_annotated or save_crops), "--ray writes only Parquet")
        from besra.ray import save as save_with_ray

        options.threads = options.threads or 1
        address = ray[0] if ray else None
        save_with_ray(options.create_detector(model), sources, str(output), address, **keywords)
    else:
        from besra.results import save

        keywords.update(annotated=save_annotated, crops=save_crops, inputs=[*(model or ()), *options.files])
        progress = partial(show_progress, stride=stride)
        save(options.create_detector(model), sources, output, format, progress=progress, **keywords)
    return exit_status
