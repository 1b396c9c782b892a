"""Loop schedules for the CPU: vectorization, register tiling and cache blocking."""
