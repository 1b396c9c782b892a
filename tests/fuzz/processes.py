"""Runs a fuzzer in a subprocess."""

import os
import subprocess
import sys

from tests import ROOT_DIRECTORY


def run_python(*arguments):
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # each thread reserves address space
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, env=environment, cwd=ROOT_DIRECTORY, timeout=300
    )
