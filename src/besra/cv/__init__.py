"""An OpenCV 4 compatibility layer, with OpenCV's names, results, shapes and quirks. It does not need cv2."""

from besra.cv import dnn
from besra.cv.dnn.custom import registerLayer as dnn_registerLayer
from besra.cv.dnn.custom import unregisterLayer as dnn_unregisterLayer
from besra.cv.hog import HOGDescriptor, groupRectangles
from besra.cv.installation import install_into_cv2
from besra.cv.settings import getNumThreads, setNumThreads
from besra.errors import Error as error

HOGDescriptor_getDefaultPeopleDetector = HOGDescriptor.getDefaultPeopleDetector
HOGDescriptor_getDaimlerPeopleDetector = HOGDescriptor.getDaimlerPeopleDetector
HOGDescriptor_L2Hys = HOGDESCRIPTOR_L2HYS = 0
HOGDescriptor_DEFAULT_NLEVELS = HOGDESCRIPTOR_DEFAULT_NLEVELS = 64

dnn_Net, dnn_Model, dnn_DetectionModel = dnn.Net, dnn.Model, dnn.DetectionModel
dnn_Image2BlobParams = dnn.Image2BlobParams

__all__ = [
    "HOGDescriptor",
    "dnn",
    "dnn_registerLayer",
    "dnn_unregisterLayer",
    "error",
    "getNumThreads",
    "groupRectangles",
    "install",
    "setNumThreads",
]


def install() -> None:
    """Patch these names into cv2 (OpenCV 4 or 5), so that a program written for OpenCV 4 runs unchanged."""
    prefixes = ("dnn_", "HOG", "groupRectangles")
    install_into_cv2({name: value for name, value in globals().items() if name.startswith(prefixes)})
