"""Plans, their execution and their cache: all that a warm start needs."""
