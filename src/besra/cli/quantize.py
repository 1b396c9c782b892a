"""besra quantize"""

from functools import partial
from pathlib import Path

from besra.cli.options import ModelOptions
from besra.quantization import DEFAULT_TOLERANCE
from besra.support.console import print_table, track_progress
from besra.support.outputs import build_file_name


def quantize_model(
    model: Path,
    /,
    *,
    images: Path,
    output: Path | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    threads: int | None = None,
    options: ModelOptions | None = None,
) -> None:
    """Write a detector as int8 ONNX, and report its speed and how much its detections changed.

    Parameters
    ----------
    model
        Any supported detector, with its second file as --config.
    images
        A directory of representative calibration images. A hundred are enough.
    output
        The file to write. By default MODEL.int8.onnx in the current directory.
    tolerance
        The maximum relative error of the predictions. Layers that would exceed it stay in float.
    threads
        By default one for each CPU that this process may use.
    """
    from besra.quantization import job

    keywords = (options or ModelOptions()).to_keywords()
    keywords.update(tolerance=tolerance, threads=threads)
    output = output or Path(build_file_name(model.absolute().stem, ".int8.onnx"))
    progress = partial(track_progress, title="Finding the sensitive layers")
    report = job.quantize(model, images=images, output=output, progress=progress, **keywords)
    rows = [
        ("model", output),
        ("calibrated on", f"{report.images} images"),
        ("layers", f"{len(report.in_int8)} in int8, {len(report.in_float)} too sensitive"),
        ("speed", f"{report.speedup:.2f}x the original on this machine, from frame to boxes"),
        ("boxes", f"{report.found_again} of {report.boxes} matched, and {report.new_boxes} new"),
    ]
    if report.found_again:
        rows.append(("matches", f"mean IoU {report.overlap:.3f}, score change {report.score_change:.3f}"))
        if report.mask_iou is not None:
            rows.append(("masks", f"mean IoU {report.mask_iou:.3f}"))
        if report.keypoint_error is not None:
            rows.append(("keypoints", f"mean shift {report.keypoint_error:.2%} of the box's diagonal"))
    print_table(rows, "<<")
