"""Writes docs/settings.md from the settings classes, so that the two cannot drift apart."""

import ast
import dataclasses
import inspect
import itertools
import json
from pathlib import Path

from treadle.recipes.registry import RECIPES
from treadle.settings.run import Settings
from treadle.settings.values import flag, flatten

PAGE = Path(__file__).resolve().parents[1] / "docs" / "settings.md"
OPENING = """# Settings

A recipe's defaults come first, then a file, then flags. `treadle train RECIPE --help` shows a recipe's defaults, and
`treadle plan RECIPE` what they resolve to. An unknown key is refused, with the nearest valid one.

A `.toml` or `.json` file names its recipe, and spells `--optim.adam-lr` as `adam_lr` in the section `optim`. Paths are
relative to the working directory. `None` on the command line, and `"none"` in a file, turn a setting off.

```toml
recipe = "dense-small"
data = ["corpus/*.jsonl.zst"]
steps = 2000

[optim]
lr = 6e-4
```

Settings marked * may change when a run resumes. The others define the run.
"""


def meaning(settings: object, key: str) -> str:
    """The string that follows the field, in the nearest class that has one."""
    *sections, name = key.split(".")
    for section in sections:
        settings = getattr(settings, section)
    for cls in filter(dataclasses.is_dataclass, type(settings).__mro__):
        for field, after in itertools.pairwise(ast.parse(inspect.getsource(cls)).body[0].body):
            if isinstance(field, ast.AnnAssign) and field.target.id == name and isinstance(after, ast.Expr):
                return " ".join(after.value.value.split()).replace("|", "\\|")
    raise SystemExit(f"{key} of {type(settings).__name__} has no docstring")


def table(settings: Settings, keys: list[str], defaults: bool) -> str:
    values = flatten(settings)
    rows = ["| Flag | Meaning |" + " Default |" * defaults, "|---|---|" + "---|" * defaults]
    for key in keys:
        default = "" if values[key] in (None, (), {}) else json.dumps(values[key])
        free = "" if settings.defines_run(key) else " *"
        rows.append(f"| `{flag(key)}`{free} | {meaning(settings, key)} |" + f" {default} |" * defaults)
    return "\n".join(rows) + "\n"


def page() -> str:
    common = flatten(Settings())
    parts = [OPENING, "## Every recipe\n", table(Settings(), [key for key in common if key != "recipe"], False)]
    for recipe in RECIPES.values():
        if recipe.name == "demo":  # it has the settings of quick
            continue
        settings = recipe.presets[recipe.name]
        parts += [f"## {recipe.name}\n", f"Presets: {', '.join(f'`{name}`' for name in recipe.presets)}.\n"]
        parts.append(table(settings, [key for key in flatten(settings) if key not in common], True))
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
