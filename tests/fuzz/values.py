"""Invalid values for each argument of besra.ops, hog and cv, which must run or raise `besra.Error`.

    python -m tests.fuzz.values [PATTERN] [EVERY]

It runs one in EVERY of the cases whose names match. An array that differs only in memory layout must give
the same result. Run it in a separate process: it limits memory and time, and a crash ends it.
"""

import faulthandler
import re
import signal
import sys
import traceback
import warnings
from dataclasses import is_dataclass
from functools import cache, partial

import numpy as np

import besra
from besra import cv, hog, ops
from besra.cv import dnn
from tests.support.caffe_models import format_layer

MEMORY_BYTES = 2**31
TIMEOUT_SECONDS = 10

NUMBERS = [np.nan, np.inf, -np.inf, -1, 0, 0.5, 1e-300, 1e300, -1e300, 2**31, 2**64, 10**400]
WORDS = [None, True, "", "0.5"]
LISTS = [[], [[1, 2], [3]], (1, 2, 3), {}, np.array([1, 2])]
ENUM_PARAMETERS = {"threads", "ddepth", "datalayout", "mode", "method", "be", "backendId", "targetId"}
"""Numeric enum parameters, for which lists are not tried."""

random = np.random.default_rng(0)
CORNERS = random.integers(0, 20, (12, 2))
RECTS = np.hstack([CORNERS, random.integers(10, 20, (12, 2))])
BOXES = np.hstack([CORNERS, CORNERS + RECTS[:, 2:]]).astype(np.float32)
ROTATED = np.hstack([RECTS, CORNERS[:, :1]]).astype(np.float32)
SCORES = random.random(12, np.float32)
CLASSES = np.arange(12) % 2
IMAGE = random.integers(0, 256, (40, 48, 3), np.uint8)
BLOB = random.random((1, 3, 8, 8), np.float32)
WEIGHTS = random.standard_normal(37).astype(np.float32)
GEOMETRY = {"cell": (8, 8), "block": (16, 16), "block_stride": (8, 8), "window": (16, 16)}
MODEL = hog.Model(**GEOMETRY, weights=WEIGHTS)
SIZES = {"_winSize": (16, 16), "_blockSize": (16, 16), "_blockStride": (8, 8), "_cellSize": (8, 8)}
PROTOTXT = ('input: "data" ' + format_layer("ReLU", bottoms="data", tops="relu", name="relu")).encode()
REGION_CFG = b"""[net]
width=8
height=8
channels=3
[maxpool]
[route]
layers=-1,-1
[yolo]
classes=1
num=1
mask=0
anchors=4,4
"""


@cache
def get_descriptor():
    instance = cv.HOGDescriptor(**SIZES, _nbins=9)
    instance.setSVMDetector(WEIGHTS)
    return instance


def bind_method(create, name):
    return lambda **arguments: getattr(create(), name)(**arguments)


def run_hog_model(**fields):
    return besra.Detector(hog.Model(**fields), size=48, threads=1)(IMAGE)


def run_descriptor(svmdetector, **sizes):
    instance = cv.HOGDescriptor(**sizes)
    instance.setSVMDetector(svmdetector)
    return instance.detectMultiScale(IMAGE)


def build_blob_with_params(image, rBlob, imageSize, **settings):
    param = dnn.Image2BlobParams(**settings)
    return dnn.blobFromImageWithParams(image, param), param.blobRectsToImageRects(rBlob, imageSize)


def create_net():
    return dnn.readNetFromCaffe(PROTOTXT)


def run_net(outputName, backendId, targetId, names, shape, **input):
    instance = create_net()
    instance.setPreferableBackend(backendId)
    instance.setPreferableTarget(targetId)
    instance.setInputsNames(names)
    instance.setInputShape("", shape)
    instance.get_declared_size()
    instance.setInput(**input)
    return instance.forward(outputName)


def edit_net(outPin, inpPin, blobs, numParam, blob, **layer):
    instance = create_net()
    instance.getLayer(instance.addLayer(**layer)).blobs = blobs
    instance.connect(outPin, inpPin)
    instance.setParam(2, numParam, blob)
    return instance.getParam(2, numParam), instance.getLayersShapes((1, 3, 8, 8))


def run_model(frame, network, outNames, **settings):
    instance = dnn.Model(network=create_net() if network is ... else network)
    instance.setInputParams(**settings)
    return instance.setOutputNames(outNames).predict(frame)


def set_threads(nthreads):
    cv.setNumThreads(nthreads)
    try:
        return cv.getNumThreads()
    finally:
        cv.setNumThreads(1)


def bind(function, **arguments):
    return function, arguments


EXECUTION = {"device": "cpu", "threads": 1}
NMS = {"boxes": BOXES, "scores": SCORES, "iou_threshold": 0.3, "max_detections": 5} | EXECUTION
CV_NMS = {"bboxes": RECTS, "scores": SCORES, "score_threshold": 0.1, "nms_threshold": 0.7, "top_k": 9}
BORDER = {"image": IMAGE, "border": "constant", "border_value": 9, "color": "bgr"} | EXECUTION
SLIDING = {"img": IMAGE, "winStride": (8, 8), "padding": (8, 8)}
BLOBS = {"scalefactor": 0.5, "size": (9, 7), "mean": (1.0, 2.0, 3.0), "swapRB": True, "ddepth": 5}

# fmt: off
CALLS = {
    "nms": bind(ops.nms, **NMS),
    "batched_nms": bind(ops.batched_nms, **NMS, class_ids=CLASSES),
    "nms_rotated": bind(ops.nms_rotated, **NMS | {"boxes": ROTATED}, class_ids=CLASSES),
    "soft_nms": bind(ops.soft_nms, **NMS, method="gaussian", sigma=0.5, min_score=0.01),
    "box_iou": bind(ops.box_iou, boxes1=BOXES, boxes2=BOXES[:3], fmt="xyxy", **EXECUTION),
    "box_iou rotated": bind(ops.box_iou, boxes1=ROTATED, boxes2=ROTATED[:3], fmt="xywhr"),
    "box_convert": bind(ops.box_convert, boxes=ROTATED, in_fmt="cxcywhr", out_fmt="xyxyxyxy"),
    "channel_shuffle": bind(ops.channel_shuffle, x=BLOB.reshape(1, 6, 4, 8), group=2, **EXECUTION),
    "prior_boxes": bind(
        ops.prior_boxes, feature_shape=(2, 3), image_shape=(20, 30), min_size=(4.0,), max_size=(8.0,),
        aspect_ratio=(2.0,), flip=True, offset=0.5, step_w=10.0, step_h=10.0, variance=(0.1,), **EXECUTION,
    ),
    "detection_output": bind(
        ops.detection_output, loc=BOXES.reshape(1, -1) / 99, conf=np.tile(SCORES, (1, 2)),
        priors=np.stack([BOXES, np.ones_like(BOXES)]).reshape(1, 2, -1), image_shape=(30, 30),
        num_classes=2, background_label_id=0, confidence_threshold=0.1, top_k=9, nms_threshold=0.4,
        keep_top_k=5, code_type="CENTER_SIZE", clip=True, normalized_bbox=False, return_count=True,
        **EXECUTION,
    ),
    "box_nms_limit": bind(
        ops.box_nms_limit, scores=SCORES.reshape(6, 2), boxes=BOXES.reshape(6, 8), batch_splits=(2, 4),
        score_thresh=0.1, nms=0.3, detections_per_im=3, soft_nms_enabled=True, soft_nms_method="gaussian",
        soft_nms_sigma=0.5, soft_nms_min_score_thres=0.01, suppress_size=True, min_size=2.0, im_width=99.0,
        im_height=99.0, **EXECUTION,
    ),
    "box_nms_limit quantised": bind(
        lambda values, scale, zero_point, **rest: ops.box_nms_limit(
            ops.Quantised(values, scale, zero_point), **rest
        ),
        values=(SCORES * 255).astype(np.uint8).reshape(6, 2), scale=0.01, zero_point=3,
        boxes=BOXES.astype(np.uint16).reshape(6, 8), output_scale=0.02, output_zero_point=1,
    ),
    "hog.Model": bind(
        run_hog_model, **GEOMETRY, window_stride=(8, 8), bins=9, signed=False, norm="l2hys", weights=WEIGHTS,
        l2hys_threshold=0.2, flavour="opencv", gamma=False, sigma=4.0, label="cat", margin=(2, 2),
        calibration=(4.0, -1.0),
    ),
    "hog.describe": bind(hog.describe, **BORDER, model=MODEL, stage="blocks"),
    "hog.windows": bind(hog.windows, **BORDER, model=MODEL, padding=(8, 8)),
    "hog.windows at": bind(hog.windows, image=IMAGE, model=MODEL, corners=CORNERS),
    "hog.detect": bind(
        hog.detect, **BORDER, models=(MODEL,), threshold=-9.0, nms=True, min_distance=9.0, scale=1.5,
        levels=4, padding=(8, 8),
    ),
    "hog.group_rectangles": bind(hog.group_rectangles, rectangles=RECTS, threshold=1, eps=0.4, scores=SCORES),
    "hog.people": bind(lambda kind: hog.people(kind).weights, kind="daimler"),
    "groupRectangles": bind(cv.groupRectangles, rectList=RECTS, groupThreshold=1, eps=0.4),
    "HOGDescriptor": bind(
        run_descriptor, **SIZES, _nbins=9, _winSigma=4.0, _L2HysThreshold=0.2, _gammaCorrection=False,
        _nlevels=4, _signedGradient=False, svmdetector=WEIGHTS,
    ),
    "HOGDescriptor.load": bind(bind_method(get_descriptor, "load"), filename="absent.xml", objname="a"),
    "HOGDescriptor.compute": bind(bind_method(get_descriptor, "compute"), **SLIDING),
    "HOGDescriptor.compute at": bind(bind_method(get_descriptor, "compute"), **SLIDING, locations=CORNERS),
    "HOGDescriptor.detect": bind(bind_method(get_descriptor, "detect"), **SLIDING, hitThreshold=-9.0),
    "HOGDescriptor.detect at": bind(
        bind_method(get_descriptor, "detect"), img=IMAGE, hitThreshold=-9.0, searchLocations=CORNERS
    ),
    "detectMultiScale": bind(
        bind_method(get_descriptor, "detectMultiScale"), **SLIDING, hitThreshold=-9.0, scale=1.2,
        groupThreshold=1.0, useMeanshiftGrouping=False,
    ),
    "detectMultiScale mean shift": bind(
        partial(bind_method(get_descriptor, "detectMultiScale"), useMeanshiftGrouping=True), img=IMAGE,
        hitThreshold=-9.0, scale=1.2, groupThreshold=0.0,
    ),
    "NMSBoxes": bind(dnn.NMSBoxes, **CV_NMS, eta=0.9),
    "NMSBoxesBatched": bind(dnn.NMSBoxesBatched, **CV_NMS, class_ids=CLASSES, eta=0.9),
    "NMSBoxesRotated": bind(
        lambda center, angle, **rest: dnn.NMSBoxesRotated([(center, (3, 4), angle)] * 12, **rest),
        **{key: x for key, x in CV_NMS.items() if key != "bboxes"}, center=(1, 2), angle=30.0, eta=0.9,
    ),
    "softNMSBoxes": bind(dnn.softNMSBoxes, **CV_NMS, sigma=0.5, method=2),
    "blobFromImage": bind(dnn.blobFromImage, image=IMAGE, **BLOBS, crop=True),
    "blobFromImage floats": bind(dnn.blobFromImage, image=IMAGE.astype(np.float32), size=(9, 7)),
    "blobFromImage unsized": bind(dnn.blobFromImage, image=IMAGE),
    "blobFromImages": bind(dnn.blobFromImages, images=np.stack([IMAGE, IMAGE]), size=(9, 7)),
    "blobFromImageWithParams": bind(partial(dnn.blobFromImageWithParams, IMAGE), param=None),
    "Image2BlobParams": bind(
        build_blob_with_params, image=IMAGE, **BLOBS, datalayout=4, mode=2, borderValue=(9, 9, 9),
        rBlob=RECTS, imageSize=(48, 40),
    ),
    "blobRectToImageRect": bind(
        bind_method(dnn.Image2BlobParams, "blobRectToImageRect"), rBlob=(1, 2, 3, 4), size=(9, 9)
    ),
    "imagesFromBlob": bind(dnn.imagesFromBlob, blob_=BLOB),
    "getAvailableTargets": bind(dnn.getAvailableTargets, be=1),
    "readNet": bind(
        lambda **x: dnn.readNet(**x).getLayerNames(), model="caffe", config=b"", framework=PROTOTXT
    ),
    "Net": bind(
        run_net, blob=BLOB, name="a", scalefactor=2.0, mean=(1.0, 2.0, 3.0), outputName="relu",
        backendId=0, targetId=0, names=("a",), shape=(1, 3, 8, 8),
    ),
    "Net.getLayer": bind(lambda **x: create_net().getLayer(**x).name, layerId=1),
    "Net edits": bind(
        edit_net, name="scale", type="Scale", dtype=5, params={"axis": 1}, outPin="relu", inpPin="scale",
        blobs=[np.ones(3)], numParam=0, blob=np.ones(3),
    ),
    "Net.getFLOPS": bind(bind_method(create_net, "getFLOPS"), layerId=1, netInputShape=(1, 3, 8, 8)),
    "Net.registerOutput": bind(
        bind_method(create_net, "registerOutput"), outputName="a", layerId=1, outputPort=0
    ),
    "Net.getLayerId": bind(bind_method(create_net, "getLayerId"), layer="relu"),
    "Net.getLayersCount": bind(bind_method(create_net, "getLayersCount"), layerType="ReLU"),
    "Model": bind(
        run_model, frame=IMAGE, network=..., outNames=("relu",), scale=0.5, size=(8, 8),
        mean=(1.0, 2.0, 3.0), swapRB=True, crop=True,
    ),
    "DetectionModel": bind(
        lambda **x: dnn.DetectionModel(dnn.readNetFromDarknet(REGION_CFG)).detect(**x), frame=IMAGE,
        confThreshold=0.1, nmsThreshold=0.4,
    ),
    "setNumThreads": bind(set_threads, nthreads=1),
}
# fmt: on


def vary_layout(array):
    """Return the same values in other memory layouts."""
    unaligned = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    unaligned[...] = array
    return {
        "strided": array.repeat(2, -1)[..., ::2],
        "reversed": np.flip(np.flip(array).copy()),
        "by columns": np.asfortranarray(array),
        "read-only": np.broadcast_to(array, array.shape),
        "byte-swapped": array.astype(array.dtype.newbyteorder()),
        "unaligned": unaligned,
    }


def corrupt_array(array):
    variants = {
        f"as {name}": array.astype(name) for name in ("bool", "int8", "uint64", "e", "g", "D", "O", "U")
    }
    for number in [x for x in NUMBERS if isinstance(x, float)] + [2**31, 3e38]:
        variants[f"all {number}"] = np.full(array.shape, number)
        variants[f"one {number}"] = array.astype(np.float32 if abs(number) == 3e38 else float)
        variants[f"one {number}"].flat[2] = number
    return variants | {
        "negated": -array.astype(np.int64),
        "empty": array[:0],
        "hollow": array[..., :0],
        "short": array[:-1],
        "one of each": array[(slice(1),) * min(2, array.ndim)],
        "flat": array.ravel(),
        "nested": array[None],
        "as a column": array[..., None],
        "as a list": array.tolist(),
        "masked": np.ma.masked_less(array, 0),
    }


def generate_invalid_values(key, valid):
    """Return the values by name. Names that start with "the same" must not change the result."""
    variants = {repr(x)[:20]: x for x in NUMBERS + WORDS}
    if isinstance(valid, str | bool) or key in ENUM_PARAMETERS:
        return variants
    variants |= {repr(x): x for x in [1j, *LISTS]}
    if isinstance(valid, np.ndarray):
        variants |= {f"the same, {name}": x for name, x in vary_layout(valid).items()} | corrupt_array(valid)
    elif isinstance(valid, tuple):
        variants |= {f"starting with {name}": (x, *valid[1:]) for name, x in variants.items()}
        variants |= {"the same, as a list": list(valid), "the same, as an array": np.array(valid)}
        variants |= {"large": (2**20,) * len(valid)}
    elif isinstance(valid, int | float):
        variants |= {"the same, as NumPy's": np.array(valid)[()], "as an array": np.array(valid)}
    return variants


def to_lists(result):
    if is_dataclass(result):
        return to_lists(tuple(vars(result).values()))
    return [to_lists(x) for x in result] if isinstance(result, tuple) else np.asarray(result).tolist()


def run_case(function, arguments, overrides, must_agree):
    signal.setitimer(signal.ITIMER_PROF, TIMEOUT_SECONDS)
    try:
        result = function(**arguments | overrides)
    except besra.Error as error:
        return f"FAILED to run: {error}" if must_agree else f"refused: {error}"[:200]
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        last = ([x for x in frames if "/besra/" in x.filename] or frames)[-1]
        return f"FAILED at {last.filename.rpartition('/besra/')[2]}:{last.lineno} with {error!r}"[:200]
    return "FAILED to agree" if must_agree and to_lists(result) != to_lists(function(**arguments)) else "ran"


def generate_cases(calls):
    for name, (function, arguments) in calls.items():
        for key, valid in arguments.items():
            for label, value in generate_invalid_values(key, valid).items():
                run = partial(run_case, function, arguments, {key: value}, label.startswith("the same"))
                yield f"{name}\t{key}\t{label}", run


def main(cases, pattern="", every=1):
    import resource  # which Windows lacks

    faulthandler.enable()
    warnings.simplefilter("error")  # NumPy warns where it makes a number up
    warnings.filterwarnings("ignore", ".* is not available; besra uses the CPU")
    warnings.filterwarnings("ignore", module="PIL")
    warnings.filterwarnings("ignore", category=besra.TruncationWarning)
    cv.setNumThreads(1)
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES,) * 2)
    for name, run in [case for case in cases if re.search(pattern, case[0])][:: int(every)]:
        print(name, end="\t", flush=True)
        print(run().replace("\n", " "))


if __name__ == "__main__":
    main(generate_cases(CALLS), *sys.argv[1:])
