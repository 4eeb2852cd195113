"""Operators: each has a fast path and its plain definition, the slow twin.

Kernels are chosen by device here. Other packages ask `device.py` what depends on the device, such as whether it wants
batches of a fixed shape.
"""
