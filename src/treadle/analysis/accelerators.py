"""The devices that `plan --devices` knows by name. The figures are from their makers' data sheets."""

from typing import NamedTuple

from treadle.settings.run import Precision


class Accelerator(NamedTuple):
    gibibytes: float
    """What a process can use."""
    teraflops: float | None = None
    """The peak rate of dense products in half precision, with sums in fp32."""
    precision: Precision = "bf16"
    """The default for training on it."""
    kind: str = "cuda"


GPUS = {
    "RTX2060": Accelerator(5.6, precision="fp16"),
    "RTX2070": Accelerator(7.6, precision="fp16"),
    "RTX2080": Accelerator(7.6, precision="fp16"),
    "RTX2080Ti": Accelerator(10.6, 53.8, "fp16"),
    "RTX3050": Accelerator(7.6),
    "RTX3060": Accelerator(11.6, 25.5),
    "RTX3060Ti": Accelerator(7.6, 32.4),
    "RTX3070": Accelerator(7.6, 40.6),
    "RTX3070Ti": Accelerator(7.6, 43.5),
    "RTX3080": Accelerator(9.6, 59.5),
    "RTX3080Ti": Accelerator(11.6, 68.2),
    "RTX3090": Accelerator(23.5, 71.2),
    "RTX3090Ti": Accelerator(23.5, 80.0),
    "RTX4060": Accelerator(7.6, 30.2),
    "RTX4060Ti": Accelerator(7.6, 44.1),
    "RTX4070": Accelerator(11.6, 58.3),
    "RTX4070Super": Accelerator(11.6, 71.0),
    "RTX4070Ti": Accelerator(11.6, 80.2),
    "RTX4070TiSuper": Accelerator(15.5, 88.2),
    "RTX4080": Accelerator(15.5, 97.5),
    "RTX4080Super": Accelerator(15.5, 104.4),
    "RTX4090": Accelerator(23.5, 165.2),
    "RTX5060": Accelerator(7.5, 38.4),
    "RTX5060Ti": Accelerator(7.5, 47.4),
    "RTX5070": Accelerator(11.5, 61.7),
    "RTX5070Ti": Accelerator(15.5, 87.9),
    "RTX5080": Accelerator(15.5, 112.6),
    "RTX5090": Accelerator(31.3, 209.5),
    "RTXA4000": Accelerator(15.5, 76.7),
    "RTXA5000": Accelerator(23.5, 111.1),
    "RTXA6000": Accelerator(47.4, 154.8),
    "RTX6000Ada": Accelerator(47.4, 364.2),
    "T4": Accelerator(14.6, 65.0, "fp16"),
    "V100": Accelerator(15.7, 125.0, "fp16"),
    "L4": Accelerator(22, 121.0),
    "A10": Accelerator(22, 125.0),
    "A10G": Accelerator(22, 70.0),
    "A40": Accelerator(44, 149.7),
    "L40S": Accelerator(44, 362.0),
    "A100": Accelerator(79, 312.0),
    "H100": Accelerator(79, 989.5),
    "H200": Accelerator(139, 989.5),
    "B200": Accelerator(178, 2250.0),
}
USABLE_SHARE = 39 / 40
"""Of the memory that a name such as A100-40GB states."""


def apple_chip(gigabytes: float) -> Accelerator:
    """macOS lets the GPU use two thirds of the unified memory, or three quarters of a large one."""
    share = 2 / 3 if gigabytes <= 32 else 3 / 4
    return Accelerator(share * gigabytes, precision="fp32", kind="mps")
