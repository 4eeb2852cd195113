"""Where and how a trained model runs, in every command that uses one."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

Quantize = Literal["nf4", "off"]


@dataclass(frozen=True, kw_only=True)
class Compute:
    device: Literal["cpu", "cuda", "mps"] | None = None
    """The device to run on. A Mac's GPU is used only if you ask for mps. Default: cuda if there is a GPU, else cpu."""
    precision: Literal["fp32", "bf16", "fp16"] | None = None
    """The precision in which the model is loaded and run. Default: bf16 on a GPU (fp16 on a T4 or V100), else fp32."""
    attention: Literal["auto", "plain"] = "auto"
    """The attention kernel. auto picks the fastest that works. plain always uses PyTorch's SDPA, which needs no
    compiler and no Triton."""
    compile: bool = False
    """Compile the model with torch.compile. This pays off only on a large amount of data, and is never used with a KV
    cache."""
    quantize: Quantize | None = None
    """With nf4, load the model's weight matrices in 4 bits. Default: as the model was trained or published."""

    def as_settings(self) -> dict[str, Any]:
        """The values that are also settings of every recipe."""
        values = asdict(self)
        del values["quantize"]
        return values
