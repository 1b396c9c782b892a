"""Runs a model on tensors, without a detector's preprocessing and head."""

from besra.network.network import Network, load

__all__ = ["Network", "load"]
