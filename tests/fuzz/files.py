"""Damaged HOG models, images, videos, labels and configurations, which must be read or raise `besra.Error`.

    python -m tests.fuzz.files [PATTERN] [EVERY]

It runs as `tests.fuzz.values` does. A case is determined by its name.
"""

import io
import json
import sys
import tempfile
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random

import av
from PIL import Image

from besra import CroppedMasks, Detections, Recipe, cv, hog
from besra.datasets import read_dataset
from besra.detect.identification.model_info import identify_model
from besra.evaluation.similarity import KeypointMetric, MaskMetric, RotatedMetric
from besra.media.frames import as_frame
from besra.media.sources import expand_sources
from besra.media.video import count_frames, read_frames
from besra.network.model_source import ModelSource
from tests.fuzz.mutations import mutate_bytes, mutate_text, sample_rounds
from tests.fuzz.values import IMAGE, MODEL, get_descriptor, main, run_case
from tests.support.hub_models import PREPROCESSOR_CONFIG, build_repository, write_directory

CASES_PER_SAMPLE = 1000
WORDS = ["null", "true", "[]", "{}", "[1, 2]", "NaN", "Infinity", "1e999", "names", "val", "images", "acl"]
COCO = {
    "images": [{"id": n, "file_name": f"{n}.png", "width": 48, "height": 40} for n in (1, 2)],
    "annotations": [{"image_id": 1, "category_id": 7, "bbox": [1, 2, 30, 20.5], "iscrowd": 0}],
    "categories": [{"id": 7, "name": "cat"}],
}
COCO_SHAPES = [
    {"segmentation": [[1, 2, 30, 2, 30, 20.5, 4, 20]], "keypoints": [5, 6, 2, 0, 0, 0], "num_keypoints": 1},
    {"segmentation": {"size": [40, 48], "counts": [100, 20, 1800]}, "area": 20},
    {"segmentation": {"size": [40, 48], "counts": "T3d0Xh1"}, "iscrowd": 1},
]
MASKS = CroppedMasks.from_crops([[[True] * 30] * 20], [(1, 2)])
DETECTIONS = Detections(
    [[1, 2, 31, 22]], [0.9], [0], (48, 40), keypoints=[[(5, 6), (20, 9)]], cropped_masks=MASKS
)
METRICS = {"segment": MaskMetric(), "pose": KeypointMetric(()), "obb": RotatedMetric()}


def load_model(path):
    return hog.detect(IMAGE, hog.Model.load(path), scale=1.5, threads=1)


def load_descriptor(path):
    return cv.HOGDescriptor(path).detectMultiScale(IMAGE)


def load_image(path):
    return as_frame(path, "bgr", "bgr")


def load_video(path):
    (source,) = expand_sources(path)
    count_frames(source, 2)
    return [as_frame(frame.pixels, "bgr", "bgr") for frame in read_frames(source, 2)]


def load_labels(path, tasks):
    """The shapes are also compared with a detection, since native code receives them."""
    sources = [path] if path.suffix == ".json" else [*path.parent.glob("data.yaml"), path.parent]
    for task in tasks:
        images = read_dataset(sources[0], split="val", task=task).images
        for image in sorted(images, key=lambda image: image.id):
            image.compute_xyxy((48, 40))
            metric = METRICS.get(task)
            for labeled in (x for x in image.objects if metric and not metric.check_labels([x])):
                metric.compute_similarities(DETECTIONS, [labeled], image.compute_scales((48, 40)))


def load_config(path):
    return identify_model(ModelSource(path.parent).graph, Recipe())


def encode_image(format, mode):
    exif = Image.Exif()
    exif[0x0112] = 6  # rotated by 90 degrees
    Image.fromarray(IMAGE).convert(mode).save(file := io.BytesIO(), format, exif=exif)
    return file.getvalue()


def write_video(path, codec):
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 25, width=48, height=40, pix_fmt="yuv420p")
        for level in range(8):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(IMAGE // 16 + level, "rgb24")))
        container.mux(stream.encode())


def write_samples(directory):
    """Return the function that loads each sample, by file name."""
    replace(MODEL, label="cat").save(directory / "hog.json")
    loaders = {"hog.json": load_model}
    for name in ("hog.xml", "hog.yml"):
        get_descriptor().save(directory / name)
        loaders[name] = load_descriptor
    modes = {"JPEG": "RGB", "PNG": "P", "WEBP": "RGBA", "BMP": "RGB", "TIFF": "CMYK", "PPM": "L", "GIF": "P"}
    for format, mode in modes.items():
        (directory / f"image.{format}").write_bytes(encode_image(format, mode))
        loaders[f"image.{format}"] = load_image
    for name, codec in {"video.mp4": "h264", "video.avi": "mpeg4", "video.mkv": "h264"}.items():
        write_video(directory / name, codec)
        loaders[name] = load_video
    annotations = [COCO["annotations"][0] | shape for shape in COCO_SHAPES]
    labels = {
        "coco/labels.json": json.dumps(COCO | {"annotations": annotations}, indent=1),
        "dota/1.txt": "gsd:0.1\n1 2 30 2 30 20.5 4 20 cat 0\n5 5 9 7 8 11 3 9 large dog 1\n",
        "dota/2.txt": "",
        "pose/1.txt": "0 0.5 0.5 0.2 0.3 0.4 0.5 2 0 0 0\n0 0.5 0.5 0.2 0.3 0.4 0.5 0.9 0.6 0.6 0.1 0.8\n",
        "pose/data.yaml": "names: [cat]\nkpt_shape: [2, 3]\nkpt_oks_sigmas: [0.1, 0.2]\n",
        "yolo/1.txt": "0 0.5 0.5 0.2 0.3\n1 0.1 0.1 0.5 0.1 0.3 0.4\n1 .1 .1 .5 .1 .5 .4 .1 .4\n",
        "yolo/data.yaml": "val: ../yolo\nnames:\n  0: cat\n  1: dog\n",
    }
    for name, text in labels.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(text)
        for image in ("1.png", "2.png"):
            (directory / name).with_name(image).write_bytes(encode_image("PNG", "RGB"))
    geometry = {"size": {"max_height": 64, "max_width": 64}, "pad_size": [64, 64], "resample": 2}
    write_directory(directory / "detr", build_repository(preprocessor=PREPROCESSOR_CONFIG | geometry))
    loaders |= dict.fromkeys(["detr/config.json", "detr/preprocessor_config.json"], load_config)
    for name in filter(labels.get, labels):
        loaders[name] = partial(load_labels, tasks=["detect", *(["pose"] if "pose" in name else METRICS)])
    return loaders


def run_mutated(load, path, seed):
    random = Random(seed)
    original = content = path.read_bytes()
    for _ in sample_rounds(random):
        if load in (load_image, load_video):
            head = random.choice([200, len(content)])  # the header has most of the structure
            content = mutate_bytes(content[:head], random) + content[head:]
        elif random.random() < 0.2:
            content = mutate_bytes(content, random)
        else:
            content = mutate_text(content.decode(errors="replace"), random, WORDS).encode()
    path.write_bytes(content)
    try:
        return run_case(load, {"path": path}, {}, must_agree=False)
    finally:
        path.write_bytes(original)


def generate_cases(directory):
    warnings.filterwarnings("ignore", ".*(every polygon has four points|every row has|have no label file)")
    for name, load in write_samples(directory).items():
        load(directory / name)
        for seed in range(CASES_PER_SAMPLE):
            yield f"{name}\tcase\t{seed}", partial(run_mutated, load, directory / name, seed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(generate_cases(Path(temporary_directory)), *sys.argv[1:])
