"""Times a model in besra and in the installed peers, and compares their outputs. The entry point is `job`."""
