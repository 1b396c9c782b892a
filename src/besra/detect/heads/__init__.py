"""Detection heads: the `Head` protocol, its implementations and their registry."""
