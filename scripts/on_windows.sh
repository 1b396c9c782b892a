#!/usr/bin/env bash
# Runs tests with Windows' own Python and wheels, under Wine: scripts/on_windows.sh DIRECTORY [PYTEST ARGUMENTS]
# It needs wine and micromamba, and keeps that Python in DIRECTORY.
set -euo pipefail
windows=$(realpath "$1")
shift
cd "$(dirname "$0")/.."

# NumPy needs more of the C library than Wine's has, so it gets Microsoft's, which comes with Python.
export WINEPREFIX=$windows/wine WINEDEBUG=-all WINEDLLOVERRIDES=ucrtbase=n,b
if [[ ! -d $windows/site ]]; then
  micromamba create -qy -p "$windows" --platform win-64 -c conda-forge python=3.11
  wine winecfg -v win10
  python3 -m pip install --quiet --target "$windows/site" --only-binary=:all: --python-version 3.11 \
    --platform win_amd64 '.[eval,train,video]' ai-edge-litert colorama hypothesis onnxruntime \
    'opencv-python-headless<5' pyarrow pycocotools pytest supervision
fi
(($#)) || set -- tests/kernels tests/{jit/test_jit,detect/test_detector,hog/test_hog,cli/test_cli}.py
export WINEPATH=$windows/Library/bin PYTHONPATH="$PWD/src;$windows/site"
# Wine gives Python its standard streams only as pipes.
wine "$windows/python.exe" -m pytest "$@" </dev/null 2>&1 | cat
