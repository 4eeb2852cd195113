"""What this machine's processor can do. Choices follow from that and from shapes, so that a resume repeats them."""

import functools
from typing import NamedTuple

import torch

BF16_MIN_WIDTH = 256
"""In a narrower model, casting costs about as much as the faster products save."""


class Processor(NamedTuple):
    name: str
    amd: bool = False
    avx2: bool = False
    avx512: bool = False
    bf16: bool = False
    """It has instructions for products in bf16: AVX-512's or AMX."""
    amx: bool = False


@functools.cache
def current() -> Processor:
    has = torch.cpu.get_capabilities()
    return Processor(
        name=str(has.get("cpu_name", "")),
        amd=bool(has.get("sse4a")),  # no other maker has these instructions, and a virtual machine may hide the name
        avx2=bool(has.get("avx2") and has.get("fma3")),
        avx512=all(has.get(f"avx512_{part}") for part in ("f", "bw", "dq", "vl")),
        bf16=bool(has.get("avx512_bf16") or has.get("amx_bf16")),
        amx=bool(has.get("amx_bf16")),
    )


def gains_from_bf16(width: int) -> bool:
    return current().bf16 and width >= BF16_MIN_WIDTH
