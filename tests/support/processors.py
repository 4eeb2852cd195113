"""Taking the paths of other processors. Where this one lacks a kernel's instructions, the next best path runs."""

import functools

import torch

from treadle.ops.cpu import compiled, processor

PROCESSORS = {
    "amd": processor.Processor("AMD", amd=True, avx2=True, avx512=True),
    "amd-bf16": processor.Processor("AMD", amd=True, avx2=True, avx512=True, bf16=True),
    "intel": processor.Processor("Intel", avx2=True, avx512=True),
    "intel-amx": processor.Processor("Intel", avx2=True, avx512=True, bf16=True, amx=True),
}


def pretend(monkeypatch, name, kernels="native"):
    """`kernels` is "native", "none" for a machine without a compiler, "wide" for AVX-512's tiles in AVX2, "avx2" for
    a machine with no more than that, or "no-amx" for bf16 products in AVX-512's vectors.
    """
    cpu = processor.current()
    libraries = {}
    if kernels != "none":
        libraries = {dtype: compiled.library(dtype) for dtype in compiled.DTYPE_FLAGS}
    if kernels == "wide" and cpu.avx2:
        libraries[torch.float32] = _build("-mavx2", "-mfma", "-DLANES=16")
    if kernels == "avx2" and cpu.avx512:
        libraries = {dtype: _build(*compiled.AVX2_FLAGS, *flags) for dtype, flags in compiled.DTYPE_FLAGS.items()}
    if kernels == "no-amx" and compiled.uses_amx():
        libraries[torch.bfloat16] = _build(*compiled.AVX512_FLAGS, "-DBF16", *compiled.BF16_FLAGS)
    monkeypatch.setattr(compiled, "library", libraries.get)
    monkeypatch.setattr(processor, "current", lambda: PROCESSORS[name])


@functools.cache
def _build(*flags):
    return compiled.build(*flags)
