"""Where and how a trained model runs, in every command that uses one."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

Quantize = Literal["nf4", "off"]


@dataclass(frozen=True, kw_only=True)
class Compute:
    device: Literal["cpu", "cuda", "mps"] | None = None
    """Default: cuda if there is a GPU, else cpu. A Mac's GPU is used only if you ask for mps."""
    precision: Literal["fp32", "bf16", "fp16"] | None = None
    """The precision that the model is loaded and run in. Default: bf16 on a GPU (fp16 on a T4 or V100), else fp32."""
    attention: Literal["auto", "plain"] = "auto"
    """With plain, attention always runs on PyTorch's built-in SDPA, which needs no compiler and no Triton."""
    compile: bool = False
    """Compile the blocks, which only a large amount of data repays. Passes with a KV cache are never compiled."""
    quantize: Quantize | None = None
    """With nf4, the model's matrices are held in 4 bits. Default: as it was trained or published."""

    def as_settings(self) -> dict[str, Any]:
        """The values that are also settings of every recipe."""
        values = asdict(self)
        del values["quantize"]
        return values
