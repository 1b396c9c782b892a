"""Fuzzers, and tests that run a sample of their cases."""
