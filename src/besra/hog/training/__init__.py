"""Trains HOG models."""
