"""Preprocessing against OpenCV and LiteRT, and box decoding against its NumPy reference."""

import cv2
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from hypothesis import given
from hypothesis import strategies as st

from besra.graph.operators.heads import BoxCoder, DecodeBoxes, ScoreTransform
from besra.graph.operators.image import ImageInput
from besra.graph.sampling import INTERPOLATIONS, ImageRect, build_input_tables
from besra.jit.target import get_supported_targets
from besra.media.frames import as_frame
from tests.support.device import get_test_device
from tests.support.single_operator import run_kernel_and_reference
from tests.support.tflite_models import TfliteModelBuilder, run_litert

pytestmark = pytest.mark.any_device


@pytest.fixture(params=get_supported_targets(), scope="module", autouse=True)
def instruction_set(request):
    if request.config.getoption("device") and request.param_index:
        pytest.skip("a GPU's code does not depend on the CPU's instruction set")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BESRA_ISA", request.param)
        yield


lengths = st.sampled_from([1, 2, 7, 15, 16, 17, 33, 64, 130])


@given(lengths, lengths, lengths, lengths, st.sampled_from([1, 3, 4]), st.integers(0, 3))
def test_letterboxing_is_bit_identical_to_opencv(height, width, rows, columns, channels, border):
    image = np.random.default_rng(0).integers(0, 256, (height, width, channels), np.uint8)
    pixels, layout = as_frame(image, "bgr", output_color="rgb")
    tables = build_input_tables(
        layout, (columns + 2 * border, rows + border), ImageRect(border, 0, columns, rows)
    )
    memory = (pixels if pixels.flags.c_contiguous else image).ravel()
    (actual,), (reference,) = run_kernel_and_reference(
        ImageInput((0.5,) * 3, (-1.0, 0.0, 2.0), fill=9), memory, *tables
    )
    resized = cv2.resize(np.broadcast_to(image[..., :3], (height, width, 3)).copy(), (columns, rows))
    padded = np.pad(resized[..., ::-1], [(0, border), (border, border), (0, 0)], constant_values=9)
    expected = (padded * 0.5 + [-1, 0, 2]).transpose(2, 0, 1)[None]
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(reference, expected)


@pytest.mark.parametrize("class_count", [1, 15, 17])
@pytest.mark.parametrize(
    ("coder", "transform"),
    [
        (BoxCoder("distances", bins=(0, 1, 2.1, 3, 4)), ScoreTransform("sigmoid")),
        (BoxCoder("offsets", (0.1, 0.2), clip_size=(9, 7)), ScoreTransform("softmax", has_background=True)),
        (BoxCoder("tanh_sigmoid"), ScoreTransform("softmax", "sigmoid", (0.6, 0.4))),
        (BoxCoder("centers"), ScoreTransform("sigmoid", "sigmoid", (0.5, 0.5))),
        (BoxCoder("corners"), ScoreTransform("none")),
        (BoxCoder("distances", angle="sigmoid"), ScoreTransform("sigmoid")),
        (BoxCoder("centers", angle="radians"), ScoreTransform("sigmoid", "sigmoid")),
        (BoxCoder("darknet"), ScoreTransform("softmax", "sigmoid")),
        (BoxCoder("yolov5"), ScoreTransform("sigmoid", "sigmoid")),
    ],
)
def test_decoded_boxes_match_the_reference(coder, transform, class_count):
    random, grids = np.random.default_rng(0), [(3, 5, 7), (1, 2, 3)]
    widths = [coder.width, class_count + transform.has_background]
    widths += [1] * bool(transform.objectness) + [1] * bool(coder.angle)
    shapes = [(1, n * width, h, w) for n, h, w in grids for width in widths]
    head_tensors = [random.normal(-1, 2, shape).astype(np.float32) for shape in shapes]
    anchors = random.uniform(1, 9, (111, 6)).astype(np.float32)
    class_mask = np.uint8(np.arange(class_count) != 3)
    op = DecodeBoxes(coder, transform, (64, 48))
    (*actual, (actual_count,)), (*expected, (count,)) = run_kernel_and_reference(
        op, np.float32([0.3]), class_mask, anchors, *head_tensors
    )
    indices = np.arange(actual_count)
    if get_test_device() != "cpu":  # a GPU does not compact its output, and marks rejected anchors with NaN
        indices = np.flatnonzero(~np.isnan(actual[1][indices]))
    assert 0 < count == len(indices) < 111
    for actual_values, expected_values in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_values[indices], expected_values[:count], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("interpolation", [name for name in INTERPOLATIONS if name != "linear"])
def test_tensorflow_resize_modes_keep_fractional_bits(tmp_path, interpolation):
    image, model = np.random.default_rng(0).integers(0, 256, (23, 41, 3), np.uint8), TfliteModelBuilder()
    is_nearest = interpolation.startswith("nearest")
    options_type = schema.ResizeNearestNeighborOptionsT if is_nearest else schema.ResizeBilinearOptionsT
    options = options_type(interpolation.endswith("corners"), interpolation.endswith("pixel"))
    operator = "RESIZE_NEAREST_NEIGHBOR" if is_nearest else "RESIZE_BILINEAR"
    model.add_operator(operator, [model.add_input((1, *image.shape)), [34, 18]], options=options)
    (resized,) = run_litert(model.save(tmp_path), np.float32(image[None])).values()
    tables = build_input_tables(
        as_frame(image, "bgr", "bgr").layout, (20, 34), ImageRect(1, 0, 18, 34), interpolation
    )
    (actual,), (reference,) = run_kernel_and_reference(
        ImageInput((1.0,) * 3, (0.0,) * 3, fill=9), image.ravel(), *tables
    )
    expected = np.pad(resized, [(0, 0), (0, 0), (1, 1), (0, 0)], constant_values=9).transpose(0, 3, 1, 2)
    np.testing.assert_array_equal(actual, reference)
    np.testing.assert_allclose(actual, expected, atol=2 * 255 / 2**12)  # two weights of 11 bits
