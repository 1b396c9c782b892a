"""The GPU back end, for CUDA and OpenCL."""
