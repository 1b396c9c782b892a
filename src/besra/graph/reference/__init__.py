"""NumPy reference implementations that several operators share."""
