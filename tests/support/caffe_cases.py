"""Caffe layers with their parameters, as test cases."""

import numpy as np

from tests.support.caffe_models import format_layer, format_param_layer, write_random_caffemodel

CONV = "num_output: 12 kernel_size: 3"
POOL = "kernel_size: 3 stride: 2"
PRIORS = "min_size: 4 max_size: 6 aspect_ratio: 2 variance: 0.2 clip: true"
TANH = format_layer("TanH", tops="z", name="other")
CHANNEL_MEANS = format_param_layer(
    "Pooling", "pooling", "pool: AVE global_pooling: true", tops="m", name="means"
)
CHANNEL_MEANS += format_layer("Flatten", bottoms="m", tops="z", name="flat")
DOWNSAMPLE = format_param_layer("Pooling", "pooling", POOL, tops="z", name="small")

OPENCV_CASES = {
    "dilated": (
        format_param_layer("Convolution", "convolution", f"{CONV} dilation: 2 pad: 2"),
        (12, 6, 3, 3),
        (12,),
    ),
    "non-square kernel": (
        format_param_layer(
            "Convolution", "convolution", "num_output: 4 group: 2 kernel_size: [1, 3] stride: [2, 1]"
        ),
        (4, 3, 1, 3),
        (4,),
    ),
    "second of two bottoms": (
        TANH + format_param_layer("Convolution", "convolution", CONV, bottoms="x z", tops="w y"),
        (12, 6, 3, 3),
        (12,),
    ),
    "depthwise": (
        format_param_layer(
            "DepthwiseConvolution", "convolution", "num_output: 6 kernel_size: 3 bias_term: false"
        ),
        (6, 1, 3, 3),
    ),
    "deconvolution": (
        format_param_layer("Deconvolution", "convolution", f"{CONV} stride: 2 pad: 1"),
        (6, 12, 3, 3),
        (12,),
    ),
    "max pool": (format_param_layer("Pooling", "pooling", POOL),),
    "max pool, floor": (format_param_layer("Pooling", "pooling", f"{POOL} ceil_mode: false"),),
    "mean pool": (format_param_layer("Pooling", "pooling", f"{POOL} pool: AVE"),),
    "mean pool, padded": (format_param_layer("Pooling", "pooling", f"{POOL} pool: AVE pad: 1"),),
    "padded pool, last window dropped": (
        format_param_layer("Pooling", "pooling", "kernel_size: 2 stride: 2 pad: 1"),
    ),
    "global max": (format_param_layer("Pooling", "pooling", "global_pooling: true pool: MAX"),),
    "global mean": (format_param_layer("Pooling", "pooling", "global_pooling: true pool: AVE"),),
    "scale": (format_param_layer("Scale", "scale", "bias_term: true"), (6,), (6,)),
    "scale by a bottom": (CHANNEL_MEANS + format_param_layer("Scale", "scale", "axis: 0", bottoms="x z"),),
    "prelu": (format_layer("PReLU"), (6,)),
    "normalize": (format_layer("Normalize"), (1,)),
    "normalize pixels": (
        format_param_layer("Normalize", "norm", "across_spatial: false channel_shared: false"),
        (6,),
    ),
    "leaky relu": (format_param_layer("ReLU", "relu", "negative_slope: 0.1"),),
    "elu": (format_param_layer("ELU", "elu", "alpha: 0.5"),),
    "power": (format_param_layer("Power", "power", "power: 2 scale: -0.5 shift: 1"),),
    "exp": (format_param_layer("Exp", "exp", "base: 2 scale: 0.5 shift: 1"),),
    **{
        layer_type: (format_layer(layer_type),)
        for layer_type in ["ReLU6", "Sigmoid", "TanH", "AbsVal", "BNLL", "Swish", "Dropout"]
    },
    "weighted sum": (TANH + format_param_layer("Eltwise", "eltwise", "coeff: [2, 1, -1]", bottoms="x z x"),),
    "product": (TANH + format_param_layer("Eltwise", "eltwise", "operation: PROD", bottoms="x z"),),
    "maximum": (TANH + format_param_layer("Eltwise", "eltwise", "operation: MAX", bottoms="x z"),),
    "softmax": (format_param_layer("Softmax", "softmax", "axis: -2"),),
    "concat": (TANH + format_param_layer("Concat", "concat", "axis: -1", bottoms="x z"),),
    "shuffle": (format_param_layer("ShuffleChannel", "shuffle_channel", "group: 2"),),
    "permute": (format_param_layer("Permute", "permute", "order: [0, 3, 1, 2]"),),
    "flatten": (format_param_layer("Flatten", "flatten", "axis: 1 end_axis: 2"),),
    "reshape": (format_param_layer("Reshape", "reshape", "shape { dim: 0 dim: 2 dim: -1 dim: 0 }"),),
    "reshape some axes": (
        format_param_layer("Reshape", "reshape", "shape { dim: 2 dim: -1 } axis: 1 num_axes: 1"),
    ),
    "crop": (DOWNSAMPLE + format_param_layer("Crop", "crop", "offset: [3, 1]", bottoms="x z"),),
    "crop at one offset": (DOWNSAMPLE + format_param_layer("Crop", "crop", "offset: 2", bottoms="x z"),),
    "zoom": (format_param_layer("Interp", "interp", "zoom_factor: 3"),),
    "interp to a size": (format_param_layer("Interp", "interp", "height: 5 width: 9"),),
    "mvn": (format_layer("MVN"),),
    "mvn of means": (format_param_layer("MVN", "mvn", "across_channels: true normalize_variance: false"),),
    "mish": (format_layer("Mish"),),
    "hard swish": (format_layer("HardSwish"),),
    "priors": (
        format_param_layer(
            "PriorBox", "prior_box", f"{PRIORS} step_h: 2 step_w: 3 flip: false", bottoms="x x"
        ),
    ),
}
"""Layers that OpenCV computes as Caffe does: the prototxt text, then the shape of each weight blob."""


def make_resize_matrix(size, length):
    """Return the matrix of a linear resize with aligned corners."""
    return (1 - abs(np.linspace(0, size - 1, length)[:, None] - np.arange(size))).clip(0)


def compute_lrn(x):
    squares = np.pad(x * x, [(0, 0), (1, 1), (0, 0), (0, 0)])
    return x / (2 + (squares[:, :-2] + squares[:, 1:-1] + squares[:, 2:]) / 3) ** 0.75


FORMULA_CASES = {
    "inner product": (
        format_param_layer("InnerProduct", "inner_product", "num_output: 3 transpose: true"),
        [(480, 3), (3,)],
        lambda x, weights, bias: x.reshape(2, -1) @ weights + bias,
    ),
    "depthwise with a multiplier": (
        format_param_layer(
            "ConvolutionDepthwise", "convolution", "num_output: 12 kernel_size: 1 bias_term: false"
        ),
        [(12, 1, 1, 1)],
        lambda x, weights: x.repeat(2, axis=1) * weights[:, 0],
    ),
    "bias": (format_layer("Bias"), [(6,)], lambda x, bias: x + bias[:, None, None]),
    "bias of rows": (
        format_param_layer("Bias", "bias", "num_axes: 2"),
        [(6, 8)],
        lambda x, bias: x + bias[..., None],
    ),
    "bias by a bottom": (format_param_layer("Bias", "bias", "axis: 0", bottoms="x x"), [], lambda x: 2 * x),
    "scalar scale": (format_param_layer("Scale", "scale", "num_axes: 0"), [()], lambda x, factor: x * factor),
    "scale over spatial axes": (
        format_param_layer("Scale", "scale", "axis: -2 num_axes: -1"),
        [(8, 10)],
        np.multiply,
    ),
    "shared prelu": (
        format_param_layer("PReLU", "prelu", "channel_shared: true"),
        [()],
        lambda x, slope: np.where(x < 0, x * slope, x),
    ),
    "clip": (format_param_layer("Clip", "clip", "min: -1 max: 0.5"), [], lambda x: x.clip(-1, 0.5)),
    "log": (
        format_param_layer("Log", "log", "base: 10 scale: 2 shift: 20"),
        [],
        lambda x: np.log10(20 + 2 * x),
    ),
    "swish": (format_param_layer("Swish", "swish", "beta: 2"), [], lambda x: x / (1 + np.exp(-2 * x))),
    "lrn": (format_param_layer("LRN", "lrn", "local_size: 3 k: 2"), [], compute_lrn),
    "dropout": (
        format_param_layer("Dropout", "dropout", "dropout_ratio: 0.25 scale_train: false"),
        [],
        lambda x: 0.75 * x,
    ),
    "floor": (
        format_param_layer("Pooling", "pooling", "kernel_size: 6 stride: 6 round_mode: FLOOR"),
        [],
        lambda x: x[..., :6, :6].max((2, 3), keepdims=True),
    ),
    "axpy": (
        CHANNEL_MEANS
        + format_layer("Axpy", bottoms="z x x", tops="w", name="first")
        + format_layer("Axpy", bottoms="m w x"),
        [],
        lambda x: np.polyval([1, 1, 1], x.mean((2, 3), keepdims=True)) * x,
    ),
    "threshold": (
        format_param_layer("Threshold", "threshold", "threshold: 0.5"),
        [],
        lambda x: 1.0 * (x > 0.5),
    ),
    "upsample": (
        format_param_layer("Upsample", "upsample", "scale: 3"),
        [],
        lambda x: x.repeat(3, 2).repeat(3, 3),
    ),
    "shrink": (
        format_param_layer("Interp", "interp", "shrink_factor: 2 pad_beg: -1 pad_end: -2"),
        [],
        lambda x: x[..., 1:-2:2, 1:-2:2],
    ),
    "interp like a bottom": (
        DOWNSAMPLE + format_layer("Interp", bottoms="x z"),
        [],
        lambda x: make_resize_matrix(8, 4) @ x @ make_resize_matrix(10, 5).T,
    ),
    "reorg": (
        format_param_layer("Tile", "tile", "tiles: 2", tops="z", name="tile")
        + format_param_layer("Reorg", "reorg", "stride: 2", bottoms="z"),
        [],
        lambda x: np.hstack([x, x]).reshape(2, -1, 2, 10, 2).transpose(0, 2, 4, 1, 3).reshape(2, 48, 4, 5),
    ),
    "tile": (format_param_layer("Tile", "tile", "axis: -1 tiles: 3"), [], lambda x: np.tile(x, 3)),
    "sum": (
        format_param_layer("Reduction", "reduction", "axis: 2 coeff: 2"),
        [],
        lambda x: 2 * x.sum((2, 3)),
    ),
    "mean": (
        format_param_layer("Reduction", "reduction", "axis: 3 operation: MEAN"),
        [],
        lambda x: x.mean(3),
    ),
    "asum": (
        format_param_layer("Reduction", "reduction", "axis: 3 operation: ASUM"),
        [],
        lambda x: abs(x).sum(3),
    ),
    "sumsq": (
        format_param_layer("Reduction", "reduction", "axis: 3 operation: SUMSQ"),
        [],
        lambda x: (x * x).sum(3),
    ),
    "argmax": (format_param_layer("ArgMax", "argmax", "axis: 1"), [], lambda x: x.argmax(1, keepdims=True)),
    "argmax of images": (
        format_param_layer("ArgMax", "argmax", "out_max_val: true"),
        [],
        lambda x: np.reshape([(image.argmax(), image.max()) for image in x], (2, 2, 1, 1)),
    ),
    "top-k values": (
        format_param_layer("ArgMax", "argmax", "axis: 3 top_k: 2 out_max_val: true"),
        [],
        lambda x: np.sort(x)[..., :-3:-1],
    ),
    "partial permute": (
        format_param_layer("Permute", "permute", "order: [0, 3]"),
        [],
        lambda x: x.transpose(0, 3, 1, 2),
    ),
    "new last axis": (
        format_param_layer("Reshape", "reshape", "shape { dim: 1 } axis: -1"),
        [],
        lambda x: x[..., None],
    ),
}
"""Layers that OpenCV lacks or interprets differently: the text, the weight shapes and a NumPy formula."""

FASTER_RCNN_PROTOTXT = "architectures/caffe/faster_rcnn_vgg16.edited.prototxt"
FASTER_RCNN_POSTPROCESSING = (
    format_param_layer("Slice", "slice", "slice_point: 1", bottoms="rois", tops="images boxes", name="slice")
    + format_param_layer(
        "Reshape", "reshape", "shape { dim: [1, 1, -1, 1] }", bottoms="boxes", tops="priors", name="priors"
    )
    + format_param_layer(
        "Reshape", "reshape", "shape { dim: [1, -1] }", bottoms="bbox_pred", tops="loc", name="loc"
    )
    + format_param_layer(
        "Reshape", "reshape", "shape { dim: [1, -1] }", bottoms="cls_prob", tops="conf", name="conf"
    )
    + format_param_layer(
        "DetectionOutput",
        "detection_output",
        "num_classes: 21 background_label_id: 0 share_location: false code_type: CENTER_SIZE keep_top_k: 20 "
        "nms_param { nms_threshold: 0.3 } variance_encoded_in_target: true normalized_bbox: false",
        bottoms="loc conf priors",
        tops="detection_out",
        name="detection_out",
    )
)
"""Layers that convert Faster R-CNN's outputs to boxes, as in OpenCV's files."""


def write_narrow_model(source, directory, extra_layers=""):
    """Write the model with random weights, and fully connected layers of width 64 instead of 4096."""
    (prototxt := directory / source.name).write_text(source.read_text().replace("4096", "64") + extra_layers)
    return prototxt, write_random_caffemodel(prototxt, directory / "random.caffemodel")
