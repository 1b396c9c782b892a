"""cv.install() modifies cv2 irreversibly, so these tests run it in subprocesses."""

import os
import subprocess
import sys

import cv2
import numpy as np
import pytest

import besra
from besra import cv
from tests import ROOT_DIRECTORY
from tests.support import cv_programs


@pytest.fixture(scope="module", params=[4, 5])
def opencv_version(request):
    if request.param == 5 and not os.environ.get("BESRA_OPENCV5"):
        reason = (
            "needs BESRA_OPENCV5=DIR, after pip install --no-deps --target DIR 'opencv-python-headless>=5'"
        )
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return request.param


def run_python(opencv_version, *arguments):
    directories = [os.environ["BESRA_OPENCV5"] if opencv_version == 5 else "", os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, directories))}
    process = subprocess.run(
        [sys.executable, *arguments], env=environment, cwd=ROOT_DIRECTORY, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr


@pytest.fixture(scope="module")
def weights_directory(shared, tmp_path_factory):
    cv_programs.write_weights(shared, weights_directory := tmp_path_factory.mktemp("programs"))
    return weights_directory


@pytest.fixture(scope="module")
def installed_results(opencv_version, shared, weights_directory):
    run_python(opencv_version, "-m", cv_programs.__name__, shared, weights_directory)
    return dict(np.load(weights_directory / f"opencv{opencv_version}.npz"))


@pytest.mark.parametrize("program", cv_programs.PROGRAMS)
def test_program_results_match_opencv_4(program, installed_results, shared, weights_directory):
    expected, actual = (
        cv_programs.run_program(program, cv2, shared, weights_directory),
        installed_results[program.__name__],
    )
    assert len(expected) and actual.shape == expected.shape
    if program is not cv_programs.custom_crop:
        # The programs truncate coordinates, so a rounding difference can shift one by a pixel.
        np.testing.assert_allclose(actual[:, 2:], expected[:, 2:], rtol=0, atol=1)
        actual, expected = actual[:, :2], expected[:, :2]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


COEXISTENCE_SCRIPT = """
import sys, cv2, numpy as np, pytest, besra
from besra import cv

before = set(dir(cv2)), set(dir(cv2.dnn))
cv2.setNumThreads(1)
cv.install()
cv.install()
assert before[0] <= set(dir(cv2)) and before[1] <= set(dir(cv2.dnn))
from cv2.dnn import readNetFromDarknet, DNN_BACKEND_HALIDE
assert cv2.dnn_Net is cv2.dnn.Net is cv.dnn.Net and cv2.HOGDescriptor is cv.HOGDescriptor

assert cv.getNumThreads() == 1
cv2.setNumThreads(2)
assert cv.getNumThreads() == cv2.getNumThreads() == 2

for invalid_call in (
    lambda: cv2.dnn.readNet("absent.onnx"),
    lambda: cv2.dnn.Net().forward(),
    lambda: cv2.dnn.blobFromImage(None),
    lambda: cv2.dnn_DetectionModel("absent.pb"),
    lambda: cv2.HOGDescriptor().setSVMDetector(np.ones(3)),
):
    with pytest.raises(cv2.error) as caught:
        invalid_call()
    assert isinstance(caught.value, besra.Error) and caught.value.msg == str(caught.value)
with pytest.raises(cv2.error) as caught:
    cv2.dnn.readNet("absent.xml", "absent.bin")
assert not isinstance(caught.value, besra.Error)

image = np.random.default_rng(0).integers(0, 256, (240, 320, 3), np.uint8)
assert (cv2.dnn.blobFromImage(cv2.UMat(image))[0] == image.transpose(2, 0, 1)).all()
net = cv2.dnn.readNet(sys.argv[1])
models = cv2.dnn_ClassificationModel(net), cv2.dnn.Model(net)
for model in models:
    model.setInputParams(1 / 255, (352, 352))
np.testing.assert_allclose(*(model.predict(image)[0] for model in models), atol=1e-4)
assert isinstance(models[0], cv2.dnn.ClassificationModel)
del models, model

class Classifier(cv2.dnn.ClassificationModel):
    def __init__(self):
        super().__init__(net)
        self.setInputParams(1 / 255, (352, 352))

assert Classifier.classify is cv2.dnn.ClassificationModel.classify
assert (classifier := Classifier()).predict(image)[0].shape == (1, 85, 22, 22)
import os; os._exit(0)  # OpenCV cannot free it
"""


def test_the_rest_of_cv2_works_after_install(opencv_version, shared, monkeypatch):
    monkeypatch.setenv("PYTHONMALLOC", "debug")  # so that an invalid free aborts the process
    run_python(opencv_version, "-c", COEXISTENCE_SCRIPT, shared / "models/onnx-fastestdet/FastestDet.onnx")


def test_install_reports_missing_opencv(monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.raises(besra.Error, match="cv2 is missing"):
        cv.install()


WARM_START_SCRIPT = """
import sys
sys.modules["cv2"] = None
import numpy as np
from besra import cv

cv.setNumThreads(1)
net = cv.dnn.readNet(*sys.argv[2:])
net.setInput(cv.dnn.blobFromImage(np.zeros((90, 70, 3), np.uint8), size=(320, 240)))
assert len(net.forward(net.getUnconnectedOutLayersNames())) == 2 and net.getPerfProfile()[0]
cold_modules = {"google.protobuf", "besra.formats.caffe", "besra.compiler.pipeline"} & set(sys.modules)
assert bool(cold_modules) == (sys.argv[1] == "cold"), cold_modules
"""


def test_a_warm_start_parses_nothing_and_needs_no_opencv(shared, tmp_path, monkeypatch):
    monkeypatch.setenv("BESRA_CACHE_DIR", str(tmp_path))
    for start in ("cold", "warm"):
        run_python(4, "-c", WARM_START_SCRIPT, start, *(shared / "models/caffe-ultraface").glob("RFB-320.*"))
