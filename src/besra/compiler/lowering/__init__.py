"""The device-independent part of lowering, which turns the layers of an optimized graph into steps.

A rule is a function (lowering, layer, op) that adds steps and returns views of the layer's outputs.
Where only the kernel differs between devices, a rule takes the back end's part as an extra parameter.
"""
