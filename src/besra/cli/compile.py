"""besra compile"""

import tempfile
from pathlib import Path

import numpy as np

from besra.cli.options import DetectorOptions
from besra.errors import Error
from besra.support import disk_cache


def compile_model(model: Path | None = None, *, options: DetectorOptions | None = None) -> None:
    """Fill the cache, so that a detector's first start is as fast as later ones.

    Pass the flags that the detector will run with. The cache suits CPUs with the same instruction set.

    Parameters
    ----------
    model
        A detector. By default the HOG people detector.
    """
    directory = disk_cache.get_directory()
    try:  # the cache itself ignores write errors
        disk_cache.create_directory()
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise Error(f"cannot write the cache in {directory}: {error.strerror}; set BESRA_CACHE_DIR") from None
    (options or DetectorOptions()).create_detector(model)(np.zeros((480, 640, 3), np.uint8))
    print(f"The cache in {directory} is ready.")
