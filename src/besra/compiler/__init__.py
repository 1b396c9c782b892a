"""Compiles a static graph into a plan. Imported only on a plan-cache miss."""
