"""Operators: each has a fast path and its plain definition, the slow twin.

`kernels.py` decides once which kernels a run uses. Other packages ask `device.py` what else depends on the device, such
as whether it wants batches of a fixed shape.
"""
