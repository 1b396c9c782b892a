"""besra export"""

from pathlib import Path

from besra.cli.options import ExportOptions
from besra.errors import Error
from besra.support.files import write_atomically
from besra.support.outputs import check_output


def export_model(
    model: Path, output: Path, /, *, detector: bool = False, options: ExportOptions | None = None
) -> None:
    """Write a model as standard ONNX, for other runtimes.

    Parameters
    ----------
    model
        Any supported model, with its second file as --config.
    output
        The file to write, whose name ends in .onnx.
    detector
        Include preprocessing and NMS, so that the model takes a BGR image and returns boxes.
    """
    from besra.export import to_onnx
    from besra.export.producer import check_replaceable_model

    options = options or ExportOptions()
    if output.suffix.lower() != ".onnx":
        raise Error(f"{output}: the output's name must end in .onnx; pass a second model file as --config")
    check_output(output, [model, *options.files])
    check_replaceable_model(output)
    write_atomically(output, to_onnx(model, detector=detector, **options.get_overrides()).SerializeToString())
