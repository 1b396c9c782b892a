"""Replaces data-dependent shapes with static ones, as XLA's dynamic padder does.

An axis whose length depends on the data gets a static capacity, which is an upper bound of its length, and
layers that compute the length at run time. The entries after the length are padding, with arbitrary values.
Most layers simply compute the padding too, so their kernels need not know about it.

A layer whose shapes cannot be bounded keeps its data-dependent shape, as do the layers after it, and runs in
NumPy. The logger `besra.graph.passes` reports the reason at level DEBUG.
"""

from besra.graph.padding.driver import infer_capacities, pad_dynamic_shapes

__all__ = ["infer_capacities", "pad_dynamic_shapes"]
