"""Loop schedules for CUDA and OpenCL, in CUDA's terms: thread, warp, block and grid."""
