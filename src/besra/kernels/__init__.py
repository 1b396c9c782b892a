"""All native code, written in the kernel language of `besra.jit`.

This package, `boxes` and `hog` hold device-independent arithmetic and operand types. `cpu` and `gpu` hold
loop schedules. Kernels check no bounds: the code that builds a call must ensure that all accesses are valid.
"""
