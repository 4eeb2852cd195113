"""Writes docs/settings.md from the settings classes, and the tables of docs/coming-from.md from their source."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from treadle.cli.flags import Flag, by_topic, flags_of, recipe_flags, topic_text
from treadle.recipes.registry import RECIPES, preset
from treadle.settings import foreign_names
from treadle.settings.foreign import equivalent_among
from treadle.settings.foreign_names import Equivalent, Foreign
from treadle.settings.run import Settings
from treadle.settings.values import flag, flatten

DOCS = Path(__file__).resolve().parents[1] / "docs"
MARK = "<!-- scripts/settings_reference.py writes the rest of this page. -->\n"
TITLES = {
    "data": "Data",
    "task": "Tasks and rewards",
    "mixture": "Data mixtures",
    "model": "Model and tokenizer",
    "training": "Length, batch size and early stopping",
    "optim": "Optimizer",
    "schedule": "Learning rate schedule",
    "output": "Output, checkpoints and logging",
    "wandb": "Weights & Biases",
    "watch": "Logging norms",
    "profile": "Profiling",
    "hardware": "Devices and memory",
    "layout": "Parallelism",
}
SHARED_BY = {
    "Settings of the pretraining recipes": ("quick", "dense", "moe"),
    "Settings of the fine-tuning recipes": ("chat", "preference", "rl", "distill"),
}
SAME_FLAGS = {"demo": "quick", "reward": "preference"}
"""Recipes whose section points to another's table."""
BY_RECIPE = "by recipe"
IN_MOST = ", in most recipes"


def as_markdown(text: str) -> str:
    """With flags and special tokens as code, and safe inside a table."""
    code = r"`[^`]*`|'?<\|\w+\|>'?|--[a-z][\w.*-]*[\w*]"
    text = re.sub(code, lambda match: f"`{match[0].strip('`')}`", text)
    return text.replace("|", "\\|")


def as_code(names: Iterable[object]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def flag_table(flags: Sequence[Flag], settings: Settings, defaults: dict[str, str]) -> str:
    rows = []
    for found in flags:
        name = f"`{found.name}`" if settings.defines_run(found.key) else f"`{found.name}` †"
        meaning = as_markdown(found.text)
        if found.choices:
            how_many = "Any" if found.takes_list else "One"
            meaning += f" {how_many} of {as_code(found.choices)}."
        rows.append([name, meaning, as_markdown(defaults.get(found.key, found.default))])
    return table(["Flag", "Meaning", "Default"], rows)


def section_texts(flags: Sequence[Flag], settings: Settings) -> list[str]:
    """A paragraph on each section among the flags. --mask.start, for one, makes sense only with what --mask.* is."""
    sections = dict.fromkeys(found.key.partition(".")[0] for found in flags if "." in found.key)
    paragraphs = []
    for section in sections:
        text = topic_text(settings, section)
        if text:
            paragraphs.append(as_markdown(f"{flag(section)}.*: {text}") + "\n")
    return paragraphs


def usual_defaults(names: Sequence[str]) -> dict[str, str]:
    """For each key, the default of all these recipes, or of most of them."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for name in names:
        for found in recipe_flags(preset(name)):
            counts[found.key][found.default] += 1
    usual = {}
    for key, counter in counts.items():
        default, count = counter.most_common(1)[0]
        if len(counter) == 1:
            usual[key] = default
        elif default and count > len(names) / 2:
            usual[key] = default + IN_MOST
        else:
            usual[key] = BY_RECIPE
    return usual


def common_sections() -> list[str]:
    defaults = usual_defaults(list(RECIPES))
    defaults["out"] = "`runs/RECIPE`"
    parts = ["## Settings of every recipe\n"]
    for topic, flags in by_topic(flags_of(Settings)).items():
        parts.append(f"### {TITLES[topic]}\n")
        if text := topic_text(Settings(), topic):
            parts.append(as_markdown(text) + "\n")
        parts.append(flag_table(flags, Settings(), defaults))
    return parts


def shared_flags(names: Sequence[str]) -> list[Flag]:
    """Those that these recipes all have, with one meaning, and that not every recipe has."""
    meanings = [{found.key: found.text for found in recipe_flags(preset(name))} for name in names]
    common = flatten(Settings())
    flags = []
    for found in recipe_flags(preset(names[0])):
        if found.key not in common and all(texts.get(found.key) == found.text for texts in meanings):
            flags.append(found)
    return flags


def recipe_section(name: str, listed_above: dict[str, tuple[str, str]]) -> list[str]:
    """`listed_above` has the meaning and the default that the page has already given for a key."""
    recipe, settings = RECIPES[name], preset(name)
    parts = [f"## {name}\n", as_markdown(f"{recipe.guide.title} {recipe.guide.details}") + "\n"]
    if recipe.guide.presets:
        rows = [[f"`{other}`", text[0].upper() + text[1:]] for other, text in recipe.guide.presets.items()]
        parts.append(table(["Preset", "What it is"], rows))

    own_flags = []
    default_rows = []
    for found in recipe_flags(settings):
        text, usual = listed_above.get(found.key, (None, ""))
        said_above = "" if usual == BY_RECIPE else usual.removesuffix(IN_MOST)
        if found.text != text:
            own_flags.append(found)
        elif found.default != said_above and found.key != "out":
            default_rows.append([f"`{found.name}`", as_markdown(found.default or "unset")])
    if name in SAME_FLAGS:
        parts.append(f"It has the settings of [{SAME_FLAGS[name]}](#{SAME_FLAGS[name]}).\n")
    else:
        parts.append("These settings are its own, or have a meaning of their own here:\n")
        parts.append(flag_table(own_flags, settings, {}))
        parts += section_texts(own_flags, settings)
    return [
        *parts,
        "It has these defaults of its own for the shared settings:\n",
        table(["Flag", "Default"], default_rows),
    ]


def meanings_and_defaults(flags: Sequence[Flag], defaults: dict[str, str]) -> dict[str, tuple[str, str]]:
    return {found.key: (found.text, defaults[found.key]) for found in flags}


def settings_tables() -> str:
    parts = common_sections()
    common = meanings_and_defaults(flags_of(Settings), usual_defaults(list(RECIPES)))
    listed_above = dict.fromkeys(RECIPES, common)
    for title, names in SHARED_BY.items():
        flags = shared_flags(names)
        users = [name for name in RECIPES if SAME_FLAGS.get(name, name) in names]
        defaults = usual_defaults(users)
        parts += [f"## {title}\n", f"These belong to {as_code(users)}.\n"]
        parts.append(flag_table(flags, preset(names[0]), defaults))
        listed_above |= dict.fromkeys(users, common | meanings_and_defaults(flags, defaults))
    for name in RECIPES:
        parts += recipe_section(name, listed_above[name])
    return "\n".join(parts)


def their_names(entry: Foreign) -> str:
    """Names that the same trainers use stand together."""
    by_trainers: dict[str, list[str]] = {}
    for name in entry.all_names:
        trainers = [trainer for trainer, names in entry.names.items() if name in names and trainer != "other"]
        by_trainers.setdefault(", ".join(trainers), []).append(f"`{name}`")
    groups = []
    for trainers, names in by_trainers.items():
        groups.append(f"{', '.join(names)} ({trainers})" if trainers else ", ".join(names))
    return "; ".join(groups)


def our_cells(entry: Foreign, equivalent: Equivalent) -> list[str]:
    """treadle's flags, with the recipes in which they are the answer, and the note."""
    flags = as_code(map(flag, equivalent.keys))
    users = [name for name in RECIPES if equivalent_among(entry, flatten(preset(name))) is equivalent]
    is_fallback = len(entry.equivalents) > 1 and equivalent is entry.equivalents[-1]
    if is_fallback and len(users) > 3:
        flags += " in other recipes"
    elif len(users) < len(RECIPES):
        flags += f" in {', '.join(users)}"
    return [flags, as_markdown(equivalent.note)]


def coming_from_tables() -> str:
    rows = []
    for command, theirs in foreign_names.COMMANDS.items():
        rows.append([as_code(theirs), f"`treadle {command}`"])
    parts = ["## Commands\n", table(["TRL, axolotl or nanochat", "treadle"], rows)]
    for title, entries in foreign_names.TOPICS.items():
        rows = []
        for entry in entries:
            first, *others = entry.equivalents
            rows.append([their_names(entry), *our_cells(entry, first)])
            rows += [["", *our_cells(entry, equivalent)] for equivalent in others]
        parts += [f"## {title}\n", table(["Their name", "In treadle", "What differs"], rows)]
    return "\n".join(parts)


def pages() -> dict[Path, str]:
    """Each page keeps what stands above its mark."""
    texts = {}
    for name, tables in {"settings.md": settings_tables(), "coming-from.md": coming_from_tables()}.items():
        opening, mark, _ = (DOCS / name).read_text(encoding="utf-8").partition(MARK)
        if not mark:
            raise SystemExit(f"docs/{name} has lost the line {MARK}")
        texts[DOCS / name] = f"{opening}{MARK}\n{tables}"
    return texts


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
