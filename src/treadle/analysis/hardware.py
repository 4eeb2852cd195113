"""The machines that a plan is for: this one, or GPUs that are not here."""

import re
from dataclasses import dataclass

import torch

from treadle.analysis.accelerators import GPUS, USABLE_SHARE, Accelerator, apple_chip
from treadle.errors import SettingsError
from treadle.ops import device as devices
from treadle.settings.run import Precision, Settings

ASSUMED_PEAK_FLOPS = 1e15
"""For ranking layouts on a device whose rate is unknown."""
GPUS_A_MACHINE = 8
BYTES_A_SECOND = {"within": 300e9, "between": 40e9}
"""What a GPU can send within its machine, and to other machines. They serve only to rank layouts."""


@dataclass(frozen=True)
class Hardware:
    name: str
    ranks: int
    device: torch.device
    memory: int
    """Bytes a rank."""
    peak_flops: float | None
    here: bool
    """Whether it is this machine."""
    cores: int = 1
    """A rank's."""
    precision: Precision | None = None
    """The default for training there, if it is not this machine."""


def this_machine(settings: Settings) -> Hardware:
    device = devices.choose(settings.device)
    name = devices.describe(device)
    return Hardware(
        name=name,
        ranks=settings.ranks,
        device=device,
        memory=devices.total_memory(device, settings.ranks),
        peak_flops=settings.peak_flops or devices.peak_flops(name),
        here=True,
        cores=max(1, torch.get_num_threads() // settings.ranks),
    )


def elsewhere(settings: Settings, description: str, gibibytes: float | None) -> Hardware:
    """`description` is such as 64xH100. `gibibytes` is each device's memory, if the user gave it."""
    match = re.fullmatch(r"(?:(?P<count>[1-9]\d{0,5})\s*[X×]\s*)?(?P<name>[A-Z][\w -]*)", description.strip().upper())
    if not match:
        raise SettingsError(f"--devices {description} is not a count and a name. Write it as 1xRTX3060 or 64xH100.")
    ranks = int(match["count"] or 1)
    name, accelerator = _look_up(match["name"], gibibytes)
    if settings.device not in (None, accelerator.kind) or settings.ranks not in (1, ranks):
        raise SettingsError(f"--devices {description} already says where the run is. Leave out --device and --ranks.")
    if accelerator.kind == "mps" and ranks > 1:
        raise SettingsError(f"A run cannot span several Macs. Give --devices 1x{name}.")
    if settings.precision == "bf16" and accelerator.precision == "fp16":
        raise SettingsError(f"The {name} has no bf16 arithmetic. Leave out --precision, or choose fp16 or fp32.")
    peak_flops = settings.peak_flops
    if peak_flops is None and accelerator.teraflops is not None:
        peak_flops = accelerator.teraflops * 1e12
    return Hardware(
        name=name,
        ranks=ranks,
        device=torch.device(accelerator.kind),
        memory=int((gibibytes or accelerator.gibibytes) * 2**30),
        peak_flops=peak_flops,
        here=False,
        precision=accelerator.precision,
    )


def _look_up(typed: str, gibibytes: float | None) -> tuple[str, Accelerator]:
    """`typed` is in upper case. It may end in the device's memory, as in RTX4060Ti-16GB and M3-Max-64GB."""
    with_size = re.fullmatch(r"(?P<name>.+?)[ _-]+(?P<size>[1-9]\d{0,3}) ?GB", typed)
    model = re.sub(r"NVIDIA|GEFORCE|TESLA|APPLE|[ _-]", "", with_size["name"] if with_size else typed)
    if re.fullmatch(r"M\d(PRO|MAX|ULTRA)?", model):
        if not with_size and not gibibytes:
            raise SettingsError(f"A Mac's GPU uses the machine's memory, so name that too: --devices {typed}-16GB.")
        return typed, apple_chip(int(with_size["size"]) if with_size else 0)

    name = {known.upper(): known for known in GPUS}.get(model)
    if name is None and gibibytes:
        return typed, Accelerator(gibibytes)
    if name is None:
        raise SettingsError(
            f"--devices names {typed}, which is not one of {', '.join(GPUS)}, or a Mac such as M3-Max-64GB. "
            "Give its memory with --device-memory GIB, and for the hours its rate with --peak-flops."
        )
    if with_size:
        usable = USABLE_SHARE * int(with_size["size"])
        return f"{name}-{with_size['size']}GB", GPUS[name]._replace(gibibytes=usable)
    return name, GPUS[name]
