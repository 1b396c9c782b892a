"""Identify a model's family, head and recipe, once for each model."""
