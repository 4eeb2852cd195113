"""The machines that a plan is for: this one, or GPUs that are not here."""

import re
from dataclasses import dataclass

import torch

from treadle.errors import SettingsError
from treadle.ops import device as devices
from treadle.settings.run import Settings

GPUS = {"H100": (79, "H100 SXM"), "H200": (139, "H200"), "A100": (79, "A100"), "A100-40GB": (39, "A100")}
"""The GiB that a process can use, and the name under which the peak rate is known."""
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
        raise SettingsError(f"--devices {description} is not a count and a name. Write it as 64xH100.")
    ranks = int(match["count"] or 1)
    name = match["name"]
    known_gibibytes, full_name = GPUS.get(name, (None, ""))
    gibibytes = gibibytes or known_gibibytes
    if not gibibytes:
        raise SettingsError(
            f"--devices names {name}, which is not one of {', '.join(GPUS)}. "
            "Give its memory with --device-memory GIB, and for the hours its rate with --peak-flops."
        )
    if settings.device not in (None, "cuda") or settings.ranks not in (1, ranks):
        raise SettingsError(f"--devices {description} already says where the run is. Leave out --device and --ranks.")
    return Hardware(
        name=name,
        ranks=ranks,
        device=torch.device("cuda"),
        memory=int(gibibytes * 2**30),
        peak_flops=settings.peak_flops or devices.peak_flops(full_name),
        here=False,
    )
