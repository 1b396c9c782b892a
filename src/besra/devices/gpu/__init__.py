"""CUDA and OpenCL devices."""
