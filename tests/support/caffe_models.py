"""The Caffe models that tests run, random weights for the architectures, and OpenCV 4 as their oracle."""

import re
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from besra.formats.caffe.caffemodel import NET_PARAMETER
from besra.formats.caffe.prototxt import read_prototxt
from besra.formats.protobuf_schema import create_message

MODELS = {
    "res10": (
        "models/caffe-res10-face/deploy.prototxt",
        "models/caffe-res10-face/res10_300x300_ssd_iter_140000.caffemodel",
    ),
    "libfacedetection": (
        "models/caffe-libfacedetection/yufacedetectnet-open-v1.prototxt",
        "models/caffe-libfacedetection/yufacedetectnet-open-v1.caffemodel",
    ),
    "ultraface": ("models/caffe-ultraface/RFB-320.prototxt", "models/caffe-ultraface/RFB-320.caffemodel"),
}
"""The prototxt and caffemodel of each trained model, relative to the shared directory."""

SSD_BLOBS = ["mbox_loc", "mbox_conf", "mbox_conf_flatten", "mbox_priorbox", "detection_out"]


class Architecture(NamedTuple):
    """An SSD without weights. Its input is "data"."""

    prototxt: str
    other_size: tuple[int, int]
    """A small (height, width) at which it also runs."""
    blobs: list[str] = SSD_BLOBS
    """The blobs that OpenCV can compute."""


ARCHITECTURES = {
    "mobilenet-ssd": Architecture("architectures/caffe/MobileNetSSD_deploy.prototxt", (160, 192)),
    "mobilenet-ssd-bn": Architecture("architectures/caffe/MobileNetSSD_deploy_with_bn.prototxt", (160, 192)),
    # At a smaller size, a depthwise convolution gets a 1x1 input, for which OpenCV's result is wrong.
    "mobilenetv2-ssdlite": Architecture(
        "architectures/caffe/mobilenetv2_ssdlite_deploy.prototxt", (272, 288)
    ),
    "shufflenet-ssd": Architecture("architectures/caffe/shufflenet_ssd_deploy.prototxt", (268, 332)),
    # OpenCV lacks the dense priors of FaceBoxes' fork.
    "faceboxes": Architecture("architectures/caffe/faceboxes_deploy.prototxt", (160, 192), SSD_BLOBS[:3]),
    "ssd300": Architecture("architectures/caffe/vgg16_ssd300_deploy.prototxt", (272, 280)),
}

OPENCV_LAYER_TESTS = [
    "convolution",
    "deconvolution",
    "inner_product",
    "lrn_channels",
    "lrn_spatial",
    "pooling_ave",
    "pooling_max",
    "softmax",
]


def load_opencv_test(shared: Path, name: str) -> tuple[Path, Path | None, np.ndarray, np.ndarray]:
    """Return the prototxt, caffemodel, "input" and expected "output" of one of OpenCV's layer tests."""
    stem = shared / "peer-tests/caffe-layers" / f"layer_{name}"
    caffemodel, input_path = stem.with_suffix(".caffemodel"), stem.with_suffix(".input.npy")
    return (
        stem.with_suffix(".prototxt"),
        caffemodel if caffemodel.exists() else None,
        np.load(input_path if input_path.exists() else stem.with_name("blob.npy")),
        np.load(stem.with_suffix(".npy")),
    )


INPUT_HEADER = 'input: "x" input_shape { dim: 1 dim: 6 dim: 8 dim: 10 }\n'


def format_layer(
    layer_type: str, fields: str = "", bottoms: str = "x", tops: str = "y", name: str = "it"
) -> str:
    """Return the prototxt text of one layer, to follow `INPUT_HEADER`."""
    connections = [f'bottom: "{blob}"' for blob in bottoms.split()] + [
        f'top: "{blob}"' for blob in tops.split()
    ]
    return f'layer {{ name: "{name}" type: "{layer_type}" {" ".join(connections)} {fields} }}\n'


def format_param_layer(layer_type: str, stem: str, fields: str, **connections: str) -> str:
    """Return the prototxt text of a layer with one `*_param` message."""
    return format_layer(layer_type, f"{stem}_param {{ {fields} }}", **connections)


def write_model(
    directory: Path, text: str, *blobs: np.ndarray, legacy: bool = False
) -> tuple[Path, Path | None]:
    """Write a prototxt and, if there are `blobs`, a caffemodel with them for the layer named "it"."""
    (directory / "net.prototxt").write_text(text)
    caffemodel = (
        write_caffemodel(directory / "net.caffemodel", {"it": blobs}, legacy=legacy) if blobs else None
    )
    return directory / "net.prototxt", caffemodel


def write_caffemodel(path: Path, weights: dict[str, list[np.ndarray]], *, legacy: bool = False) -> Path:
    """Write the blobs of each named layer. With `legacy`, use the V1 format and its four axes."""
    net = create_message(NET_PARAMETER)
    for name, arrays in weights.items():
        spec = (net.layers if legacy else net.layer).add(name=name.encode())
        for array in map(np.asarray, arrays):
            blob = spec.blobs.add(data=[array.astype("<f4").tobytes()])
            if legacy:
                blob.num, blob.channels, blob.height, blob.width = (1, 1, 1, 1, *array.shape)[-4:]
            else:
                blob.shape.SetInParent()
                blob.shape.dim.extend(array.shape)
    path.write_bytes(net.SerializeToString())
    return path


def write_random_caffemodel(prototxt: Path, path: Path, seed: int = 5) -> Path:
    """Write weights for one of `ARCHITECTURES` that keep activations near 1, for standard normal input.

    Track each blob's expected mean square, and scale every convolution to normalize it to 1.
    With the default seed, every architecture detects something.
    """
    rng, net, weights = np.random.default_rng(seed), read_prototxt(prototxt.read_text()), {}
    channels = {name: shape[1] for name, shape in net.inputs}
    # The mean square has two parts: a signed one, which a ReLU halves, and one that is already rectified.
    unit = np.array([1.0, 0.0])
    mean_squares = dict.fromkeys(channels, unit)
    for spec in net.layers:
        param = spec.param
        count, mean_square = channels[spec.bottoms[0]], mean_squares[spec.bottoms[0]]
        match spec.type:
            case "Convolution" | "DepthwiseConvolution":
                group = param.group or (1 if spec.type == "Convolution" else count)
                filters = rng.normal(size=(param.num_output, count // group, *param.kernel_size * 2))
                filters /= np.sqrt(filters[0].size * mean_square.sum())
                count, mean_square = param.num_output, unit
                weights[spec.name] = [filters, rng.normal(0, 0.1, count)][: 1 + param.bias_term]
            case "ROIPooling":
                count, mean_square = count * param.pooled_h * param.pooled_w, mean_square * 2
            case "InnerProduct":
                matrix = rng.normal(size=(param.num_output, count)) / np.sqrt(count * mean_square.sum())
                count, mean_square = param.num_output, unit
                weights[spec.name] = [matrix, rng.normal(0, 0.1, count)]
            case "BatchNorm":
                # Running sums with a total weight of 2, by which a reader must divide.
                weights[spec.name] = [rng.normal(0, 0.2, count), rng.uniform(1.6, 2.4, count), [2]]
            case "Scale":
                blobs = [rng.uniform(0.8, 1.2, count), rng.normal(0, 0.1, count)]
                weights[spec.name] = blobs[: 1 + param.bias_term]
            case "Normalize":
                weights[spec.name], mean_square = [rng.uniform(0.8, 1.2, count) * np.sqrt(count)], unit
            case "ReLU":
                mean_square = np.array([0, mean_square[0] / 2 + mean_square[1]])
            case "Pooling" if param.pool == "MAX":
                mean_square = mean_square * 2
            case "Eltwise":
                mean_square = sum(mean_squares[name] for name in spec.bottoms)
            case "Concat":
                count = sum(channels[name] for name in spec.bottoms)
                mean_square = sum(mean_squares[name] * channels[name] for name in spec.bottoms) / count
        for top in spec.tops:
            channels[top], mean_squares[top] = count, mean_square
    return write_caffemodel(path, weights)


def run_opencv(
    prototxt: Path, caffemodel: Path | None, inputs: dict[str, np.ndarray], blobs: list[str]
) -> dict[str, np.ndarray]:
    """Return the named blobs as OpenCV 4 computes them, after any in-place layers.

    Each must be its layer's only top.
    """
    text = replace_depthwise(prototxt.read_text())
    if "detection_out" not in blobs:
        # OpenCV validates even the layers that it does not run.
        text = re.sub(r'(?s)\blayer\s*\{\s*name: "detection_out".*', "", text)
    files = [text.encode(), *([caffemodel.read_bytes()] if caffemodel else [])]
    net = cv2.dnn.readNetFromCaffe(*(np.frombuffer(file, np.uint8) for file in files))
    # Fusion overwrites intermediate blobs, and Winograd adds rounding error.
    net.enableFusion(False)
    net.enableWinograd(False)
    for name, x in inputs.items():
        net.setInput(cv2.Mat(x, wrap_channels=False), name)
    # OpenCV addresses a result by its layer's name, except that it renames convolutions after their tops.
    producers = {
        top: top if spec.type in ("Convolution", "DepthwiseConvolution") else spec.name
        for spec in read_prototxt(prototxt.read_text()).layers
        for top in spec.tops
    }
    return dict(zip(blobs, net.forward([producers[blob] for blob in blobs]), strict=True))


def replace_depthwise(text: str) -> str:
    """Rewrite the forks' DepthwiseConvolution as a Convolution with one group per output channel."""

    def rewrite_layer(match: re.Match) -> str:
        body = match[1]
        if "group" not in body:
            body = re.sub(r"num_output:( *\d+)", r"\g<0> group:\1", body)
        return f'"Convolution"{body}'

    return re.sub(r'(?s)"DepthwiseConvolution"(.*?)(?=\blayer\s*\{|\Z)', rewrite_layer, text)
