"""Helpers and model builders that tests and benchmarks share."""
