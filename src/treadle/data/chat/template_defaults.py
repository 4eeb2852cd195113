"""Writing a run's --template-kwargs into its chat template, so that every server renders the prompt that it learned."""

import copy
from collections.abc import Mapping
from typing import Any

from treadle.data.tokens.tokenizer import Tokenizer


def with_template_defaults(tokenizer: Tokenizer, variables: Mapping[str, Any]) -> Tokenizer:
    """A copy whose templates take these values unless their caller gives others."""
    templates = tokenizer.config.get("chat_template")
    if not variables or not templates:
        return tokenizer
    # Python's literals are Jinja's too. Templates are rendered with trim_blocks, so the line breaks write nothing.
    lines = []
    for name, value in variables.items():
        lines.append(f"{{% if {name} is not defined or {name} is none %}}{{% set {name} = {value!r} %}}{{% endif %}}\n")
    defaults = "".join(lines)

    def extended(source: str) -> str:
        return defaults + source.removeprefix(defaults)

    if isinstance(templates, str):
        templates = extended(templates)
    elif isinstance(templates, list):
        templates = [entry | {"template": extended(entry["template"])} for entry in templates]
    else:
        templates = {name: extended(source) for name, source in templates.items()}
    changed = copy.copy(tokenizer)
    changed.config = tokenizer.config | {"chat_template": templates}
    return changed
