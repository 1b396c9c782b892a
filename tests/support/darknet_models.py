"""Small Darknet models, and random weights for a cfg."""

import math
import struct

import numpy as np
import pytest

from besra.formats import read_model
from besra.formats.darknet import reader
from besra.formats.darknet.weights import DarknetWeights

HEADER = struct.pack("<iiiq", 0, 2, 5, 0)
NET = "[net] width=10 height=8 channels=4 "
CONV = "[convolutional] filters=8 size=3 pad=1 activation=linear "
YOLO = "[convolutional] filters=14 size=1 activation=linear [yolo] classes=2 num=3 anchors=1,2,3,4,5,6 "


def write_cfg(directory, text):
    """Write a cfg with one line for each whitespace-separated token of `text`."""
    (path := directory / "net.cfg").write_text("\n".join(text.split()))
    return path


def write_weights(directory, *arrays, header=HEADER):
    values = b"".join(np.asarray(array, "<f4").tobytes() for array in arrays)
    (path := directory / "net.weights").write_bytes(header + values)
    return path


def write_random_weights(cfg, directory):
    """Return `cfg` and weights that keep activations near 1. OpenCV reads them too, checking their order."""
    rng, arrays = np.random.default_rng(0), []

    class RandomWeights(DarknetWeights):
        def take(self, layer, shape):
            values = rng.random(shape, np.float32) - np.float32(0.5)
            arrays.append(values * np.float32(math.sqrt(12 / values[0].size) if shape[1:] else 0.5))
            return []

        def take_statistics(self, layer, channels):
            arrays.extend(rng.uniform(low, low + 0.4, channels) for low in (0.8, -0.2, 0.8))
            return []

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "DarknetWeights", RandomWeights)
        read_model(cfg)
    return cfg, write_weights(directory, *arrays)


OPENCV_CASES = {
    "groups": "[convolutional] filters=6 groups=2 size=3 stride=2 padding=2 activation=swish",
    "asymmetric pool padding": CONV + "[maxpool] size=4 stride=3",
    "grouped route": CONV + CONV + "[route] layers=0,-1 groups=2 group_id=1",
    "shortcut from fewer channels": CONV + CONV.replace("=8", "=12") + "[shortcut] from=0 activation=relu",
    "shortcut from more channels": CONV
    + CONV.replace("=8", "=5")
    + "[shortcut] from=-2 alpha=2 activation=tanh",
    "sam": CONV + CONV.replace("linear", "logistic") + "[sam] from=-2",
    "squeeze and excite": CONV + "[avgpool] " + CONV + "[scale_channels] from=0",
    "reorg": CONV + "[reorg] stride=2",
    "classifier": CONV
    + "[maxpool] size=2 stride=2 [connected] output=7 activation=leaky [dropout] [softmax]",
    "yolo": YOLO + "mask=2,0 scale_x_y=1.2",
    "region": "[convolutional] filters=14 size=1 activation=linear "
    "[region] classes=2 num=2 softmax=1 anchors=1,2,.5,.7",
}
