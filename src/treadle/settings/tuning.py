"""The settings of every recipe that fine-tunes a decoder, in full or with an adapter."""

from dataclasses import dataclass, field

from treadle.errors import SettingsError
from treadle.settings.compute import Quantize
from treadle.settings.run import Settings
from treadle.settings.values import Amount, Count, Hidden, Size, flag


@dataclass(frozen=True, kw_only=True)
class AdapterSettings:
    """LoRA: freeze the model, and train a low-rank update to its weight matrices."""

    rank: Size | None = None
    """LoRA rank, such as 16, which turns LoRA on. Default: none, so all weights are trained."""
    alpha: Amount = 32.0
    """LoRA alpha. The update is scaled by alpha / rank, so one learning rate suits every rank. An adapter given as
    --init keeps its own."""
    targets: tuple[str, ...] = ()
    """LoRA target modules, by the ends of their names, as in q_proj v_proj. Default: every linear layer of the blocks,
    except routers, routed experts and the out_proj of Mamba layers."""
    tokens: tuple[Count, ...] | None = None
    """Token ids whose embeddings and output weights are trained along with LoRA. Default: the chat template's special
    tokens, if --init never learned them."""
    targets_out_proj: Hidden[bool] = False
    """Whether the default targets include a Mamba layer's out_proj, which PEFT refuses."""


@dataclass(frozen=True, kw_only=True)
class TuningSettings(Settings):
    """`inference.opening.ready_to_tune` applies these to the model."""

    adapter: AdapterSettings = field(default_factory=AdapterSettings)
    quantize: Quantize | None = None
    """With nf4, keep the frozen model in 4 bits (QLoRA). This needs --adapter.rank. Default: as --init is stored."""

    @property
    def trains_reward_model(self) -> bool:
        """The decoder then gets a score head."""
        return False

    def check_adapter(self) -> None:
        if self.adapter.rank is None:
            for key in ("alpha", "targets"):
                if getattr(self.adapter, key) != getattr(AdapterSettings(), key):
                    raise SettingsError(f"{flag(f'adapter.{key}')} would have no effect. Add --adapter.rank N.")
            if self.adapter.tokens:
                raise SettingsError("--adapter.tokens would have no effect. Add --adapter.rank N.")
            if self.quantize == "nf4":
                raise SettingsError("Weights in 4 bits cannot be trained. Add --adapter.rank 16 to --quantize nf4.")
        if not self.adapter.alpha:
            raise SettingsError("--adapter.alpha is 0, so the adapter could never change the model. Raise it.")
