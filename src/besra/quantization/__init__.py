"""Converts a detector to standard QDQ ONNX by calibrating it on images. The entry point is `job.quantize`.

The command line reads the default below at every start, so this file imports nothing.
"""

DEFAULT_TOLERANCE = 0.1
"""The permitted change in the predictions, relative to their L2 norm."""
