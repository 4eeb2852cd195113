"""Taking the paths of other processors. Every one of them gives right values on any x86 machine."""

import functools

import torch

from treadle.ops.cpu import compiled, processor

PROCESSORS = {
    "amd": processor.Processor("AMD", amd=True, avx2=True, avx512=True),
    "amd-bf16": processor.Processor("AMD", amd=True, avx2=True, avx512=True, bf16=True),
    "intel": processor.Processor("Intel", avx2=True, avx512=True),
}


def pretend(monkeypatch, name, kernels="native"):
    """`kernels` is "native", "none" for a machine without a compiler, or "wide" for AVX-512's tiles in AVX2."""
    libraries = {}
    if kernels != "none":
        libraries = {dtype: compiled.library(dtype) for dtype in compiled.DTYPE_FLAGS}
    if kernels == "wide" and processor.current().avx2:
        libraries[torch.float32] = _wide()
    monkeypatch.setattr(compiled, "library", libraries.get)
    monkeypatch.setattr(processor, "current", lambda: PROCESSORS[name])


@functools.cache
def _wide():
    return compiled.build("-mavx2", "-mfma", "-DLANES=16")
