"""Translates TensorFlow's operators, which TFLite shares, to graph operators.

Their feature maps are NHWC, and the graph's are NCHW. A `TfTensor` records the layout of its pin, so
that a transpose is added only where the file's layout is observable, as in a reshape.
"""

from besra.formats.tf_operators import arithmetic, conv_pool, movement  # noqa: F401
