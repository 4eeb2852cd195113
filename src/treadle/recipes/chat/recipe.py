"""The recipe for supervised fine-tuning."""

from typing import TYPE_CHECKING

from treadle.recipes.chat.guide import CHAT_GUIDE
from treadle.recipes.chat.settings import PRESETS, ChatSettings
from treadle.recipes.shared.recipe import Recipe

if TYPE_CHECKING:
    from treadle.job import Job


def _build(settings: ChatSettings) -> "Job":
    from treadle.recipes.chat.build import build

    return build(settings)


CHAT = Recipe(name="chat", presets=PRESETS, guide=CHAT_GUIDE, build=_build)
