"""What a writer's folder and its recipe must agree on."""

from typing import Literal, get_args

PromptFormat = Literal["plain", "chat"]
"""How a context, a prompt and a target become tokens. writer.json calls it `layout`."""
PROMPT_FORMATS = get_args(PromptFormat)
