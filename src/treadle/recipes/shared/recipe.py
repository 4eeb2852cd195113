"""What a recipe tells the registry about itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from treadle.recipes.shared.guide import Guide
from treadle.settings.compute import Compute
from treadle.settings.run import Settings

if TYPE_CHECKING:
    from treadle.inference.base import LoadedModel
    from treadle.job import Job
    from treadle.models.folder import ModelFiles


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A recipe's `recipe.py` imports torch only inside these functions, so that --help is instant."""

    name: str
    presets: Mapping[str, Settings]
    """Named NAME or NAME-SOMETHING."""
    guide: Guide
    build: Callable[[Any], "Job"]
    """Takes the recipe's settings. It reads data, and allocates no weights.

    Without data, it stands random rows in for it and downloads no tokenizer: that is how `plan` and `bench` work.
    """
    load: Callable[["ModelFiles", Compute], "LoadedModel"] | None = None
    """Opens, on a device, a model whose `task` is this recipe's name. A recipe that trains decoders needs none."""
    needs_data: bool = True
