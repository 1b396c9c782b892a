#!/usr/bin/env bash
# Runs the kernel tests and real detectors on 64-bit Arm, by emulation: scripts/on_arm.sh DIRECTORY [PYTEST ARGUMENTS]
# It needs qemu-user and micromamba, and keeps an Arm Python in DIRECTORY.
set -euo pipefail
arm=$(realpath "$1")
shift
cd "$(dirname "$0")/.."

if [[ ! -d $arm/site ]]; then
  CONDA_OVERRIDE_GLIBC=2.34 micromamba create -qy -p "$arm" --platform linux-aarch64 -c conda-forge \
    python=3.11 sysroot_linux-aarch64 libstdcxx
  python3 -m pip install --quiet --target "$arm/site" --only-binary=:all: --python-version 3.11 \
    --platform manylinux2014_aarch64 --platform manylinux_2_27_aarch64 --platform manylinux_2_28_aarch64 \
    flatbuffers hypothesis llvmlite numpy onnx 'opencv-python-headless<5' pillow platformdirs pytest pyyaml
fi
(($#)) || set -- tests/jit/test_jit.py tests/kernels tests/devices/test_arm.py -k 'not baseline'
PYTHONPATH=$PWD/src:$arm/site exec qemu-aarch64 -L "$arm/aarch64-conda-linux-gnu/sysroot" \
  -E "LD_LIBRARY_PATH=$arm/lib" "$arm/bin/python3.11" -m pytest "$@"
