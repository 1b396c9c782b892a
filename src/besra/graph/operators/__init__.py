"""The operator set: ONNX's operators with the semantics of the current opset, and a few extensions.

An operator's dataclass fields are its attributes. Operands that determine a shape, such as `Reshape`'s,
remain inputs, since exported models compute them from the image size. They must fold to constants once
that size is known.

Every class of the modules below is exported. The other modules hold format-specific and internal operators.
"""

# ruff: noqa: F403
from besra.graph.operators.attention import *
from besra.graph.operators.boxes import *
from besra.graph.operators.composites import *
from besra.graph.operators.elementwise import *
from besra.graph.operators.indexing import *
from besra.graph.operators.logic import *
from besra.graph.operators.movement import *
from besra.graph.operators.nms import *
from besra.graph.operators.quantization import *
from besra.graph.operators.reductions import *
from besra.graph.operators.resampling import *
from besra.graph.operators.shapes import *
from besra.graph.operators.warping import *
from besra.graph.operators.windows import *
