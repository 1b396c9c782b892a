"""OpenCV 4's cv2.dnn module."""

from besra.cv.dnn import constants
from besra.cv.dnn.backends import getAvailableTargets
from besra.cv.dnn.blobs import (
    Image2BlobParams,
    blobFromImage,
    blobFromImages,
    blobFromImagesWithParams,
    blobFromImageWithParams,
    imagesFromBlob,
)
from besra.cv.dnn.boxes import NMSBoxes, NMSBoxesBatched, NMSBoxesRotated, softNMSBoxes
from besra.cv.dnn.constants import *  # noqa: F403
from besra.cv.dnn.models import DetectionModel, Model
from besra.cv.dnn.net import Net
from besra.cv.dnn.readers import (
    readNet,
    readNetFromCaffe,
    readNetFromDarknet,
    readNetFromONNX,
    readNetFromTensorflow,
    readNetFromTFLite,
)

__all__ = [
    "DetectionModel",
    "Image2BlobParams",
    "Model",
    "NMSBoxes",
    "NMSBoxesBatched",
    "NMSBoxesRotated",
    "Net",
    "blobFromImage",
    "blobFromImageWithParams",
    "blobFromImages",
    "blobFromImagesWithParams",
    "getAvailableTargets",
    "imagesFromBlob",
    "readNet",
    "readNetFromCaffe",
    "readNetFromDarknet",
    "readNetFromONNX",
    "readNetFromTFLite",
    "readNetFromTensorflow",
    "softNMSBoxes",
]
__all__ += [name for name in vars(constants) if not name.startswith("_")]
