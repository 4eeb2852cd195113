"""Finding the commands, flags and links in a text that do not exist."""

import fnmatch
import functools
import itertools
import re
from collections import defaultdict
from urllib.parse import unquote

from markdown_it import MarkdownIt

from treadle.cli import (
    bench,
    cache,
    chat,
    check,
    compare,
    data,
    export,
    harness,
    plan,
    report,
    sample,
    score,
    status,
    sweep,
)
from treadle.cli import eval as evaluate
from treadle.cli.flags import flags_of
from treadle.recipes.load_settings import load_settings
from treadle.recipes.registry import presets
from treadle.settings.values import flag

from support import TESTS

ROOT = TESTS.parent
RECIPE_OPTIONS = {"train": None, "plan": plan.Options, "check": check.Options}
RECIPE_OPTIONS |= {"bench": bench.Options, "sweep": sweep.Options}
ARGUMENTS = {
    "cache clear": cache.Clear,
    "cache list": cache.List,
    "chat": chat.Arguments,
    "compare": compare.Arguments,
    "data prepare": data.Prepare,
    "data show": data.Show,
    "eval": evaluate.Arguments,
    "export": export.Arguments,
    "harness": harness.Arguments,
    "report": report.Arguments,
    "sample": sample.Arguments,
    "score": score.Arguments,
    "status": status.Arguments,
}
GROUPS = ("cache", "data")
EVERYWHERE = {"--help", "--help-all", "--version"}
OF_LM_EVAL = {"--tasks", "--num_fewshot", "--limit", "--output_path", "--include_path", "--apply_chat_template"}
OTHER_PROGRAMS = {"accelerate", "axolotl", "curl", "git", "hf", "lm-eval", "ollama", "pip", "pytest", "trl", "uv"}
OTHER_PROGRAMS |= {"SBATCH", "cmake", "llama-cli", "llama-server", "srun", "torchrun"}
FLAG = re.compile(r"(?<![\w-])--[a-z][\w.*-]*[\w*]")
MARKDOWN = MarkdownIt("commonmark").enable("table")


def _by_name(*lists):
    """For each flag, its choices. An empty tuple stands for any value."""
    choices = defaultdict(list)
    for flags in lists:
        for found in flags:
            if found.is_positional:
                continue
            choices[found.name].append(found.choices)
            if found.kind is bool:
                section, dot, last = found.key.rpartition(".")
                choices[flag(f"{section}{dot}no_{last}")].append(())
    return dict(choices)


@functools.cache
def _class_flags(cls):
    return [] if cls is None else flags_of(cls, documented=False)


def _recipe_flags(recipes):
    return [_class_flags(type(settings)) for settings in recipes]


@functools.cache
def _all_flags():
    classes = [*RECIPE_OPTIONS.values(), *ARGUMENTS.values()]
    return _by_name(*map(_class_flags, classes), *_recipe_flags(presets().values()))


def _declared_in(source):
    """The flags that a script or a recipe file may add: its annotated fields and its arguments."""
    fields = re.findall(r"^ +([a-z]\w*): \S", source, re.MULTILINE)
    return {*map(flag, fields), *re.findall(r"add_argument\(\s*\"(--[\w-]+)", source)}


class Reader:
    """Collects the problems of one text. Its own code, and the files that it names, may declare further flags."""

    def __init__(self, text):
        self.problems = []
        self.own_flags = _declared_in(text)
        for path in re.findall(r"\b(?:examples|scripts|benchmarks)/\w+\.py", text):
            if (ROOT / path).exists():
                self.own_flags |= _declared_in((ROOT / path).read_text(encoding="utf-8"))

    def prose(self, text):
        self._flags(text, _all_flags(), self.own_flags | OF_LM_EVAL, with_values=False)

    def lines(self, text):
        """Of a code block, a script or a help text."""
        for line in text.replace("\\\n", " ").splitlines():
            for span in re.findall(r"`([^`]+)`", line):
                self.code(span, is_inline=True)
            line = re.sub(r"`[^`]+`", "", line).strip().lstrip("#$ ")
            command, _, comment = line.partition(" # ")
            self.code(command, is_inline=False)
            self.prose(comment)

    def code(self, text, is_inline):
        for part in re.split(r" (?:\||&&|\|\||;) ", text):
            words = re.sub(r"^(\w+=\S* +)*", "", part).split()
            if not words:
                continue
            program = re.split(r"[/\\]", words[0])[-1]
            if " -m treadle " in part:
                self._command(part.partition(" -m treadle ")[2].split())
            elif program == "treadle":
                self._command(words[1:])
            elif program == "python":
                self._script(words[1:])
            elif program == "make" and len(words) > 1 and (is_inline or all("=" in word for word in words[2:])):
                self._make(words[1])
            elif is_inline and program in (*RECIPE_OPTIONS, *ARGUMENTS, *presets(), *GROUPS) and FLAG.search(part):
                self._shortened_command(words)
            elif program not in OTHER_PROGRAMS:
                self._flags(part, _all_flags(), self.own_flags | OF_LM_EVAL, with_values=is_inline)

    def _command(self, words):
        """`words` follow `treadle`."""
        if not words or words[0].isupper() or words[0] in ("...", *EVERYWHERE):
            return
        text = " ".join(words)
        if text in GROUPS:
            return
        name = " ".join(words[:2]) if words[0] in GROUPS else words[0]
        if name in ARGUMENTS:
            self._flags(text, _by_name(_class_flags(ARGUMENTS[name])), OF_LM_EVAL if name == "harness" else ())
        elif name in RECIPE_OPTIONS:
            self._recipe_command(name, words[1] if len(words) > 1 else "", text)
        else:
            self.problems.append(f"treadle {text}: no such command")

    def _recipe_command(self, command, recipe, text):
        recipes = presets().values()
        own_flags = set()
        if recipe in presets() or recipe.startswith("examples/"):
            path = ROOT / recipe
            if recipe not in presets() and not path.exists():
                self.problems.append(f"treadle {text}: no such file")
                return
            recipes = [load_settings(recipe if recipe in presets() else path)]
        elif re.fullmatch(r"[a-z][a-z0-9-]*", recipe):
            self.problems.append(f"treadle {text}: no such recipe")
            return
        else:  # a placeholder, or a file of the reader's
            own_flags = self.own_flags
        known = _by_name(_class_flags(RECIPE_OPTIONS[command]), *_recipe_flags(recipes))
        self._flags(text, known, own_flags)
        if command == "sweep":
            for key in re.findall(r" ([a-z][\w.-]*)=\S*,", text):
                if flag(key) not in {*known, *self.own_flags, "--flops", "--recipe"}:
                    self.problems.append(f"treadle {text}: no setting {key}")

    def _shortened_command(self, words):
        """Such as `export --weights last`. `chat --init` could be of the command or of the recipe."""
        words = [word for word in words if word not in self.own_flags]
        readings = []
        for full in (words, ["train", *words]):
            reader = Reader("")
            reader._command(full)
            readings.append(reader.problems)
        if all(readings):
            self.problems += readings[words[0] in presets()]

    def _script(self, words):
        if not words or not words[0].startswith(("examples/", "scripts/", "benchmarks/")) or "..." in words[0]:
            return
        path = ROOT / words[0]
        if not path.exists():
            self.problems.append(f"python {words[0]}: no such file")
            return
        files = sorted(path.glob("*.py")) if path.is_dir() else [path]
        declared = _declared_in("".join(file.read_text(encoding="utf-8") for file in files))
        self._flags(" ".join(words), {}, declared)

    def _make(self, target):
        targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(encoding="utf-8"), re.MULTILINE)
        if target not in targets and not target.isupper():
            self.problems.append(f"make {target}: no such target")

    def _flags(self, text, known, also, with_values=True):
        for match in FLAG.finditer(text):
            name = match[0]
            if name in EVERYWHERE or name in also:
                continue
            if not fnmatch.filter(known, name):
                self.problems.append(f"{text}: no flag {name}")
                continue
            value = re.match(r"[ =]([a-z0-9][\w-]*)", text[match.end() :])
            all_choices = known.get(name, [()])
            if with_values and value and all(choices and value[1] not in choices for choices in all_choices):
                self.problems.append(f"{text}: {name} has no choice {value[1]}")


def _tokens(text):
    for token in MARKDOWN.parse(text):
        yield token
        yield from token.children or ()


def wrong_commands(markdown):
    reader = Reader(markdown)
    for token in _tokens(markdown):
        if token.type in ("fence", "code_block"):
            reader.lines(token.content)
        elif token.type == "code_inline":
            reader.code(token.content, is_inline=True)
        elif token.type == "text":
            reader.prose(token.content)
    return reader.problems


def wrong_commands_in_plain(text):
    reader = Reader(text)
    reader.lines(text)
    return reader.problems


@functools.cache
def anchors(markdown):
    """As GitHub makes them of headings."""
    found = set()
    tokens = MARKDOWN.parse(markdown)
    for token, following in itertools.pairwise(tokens):
        if token.type != "heading_open":
            continue
        title = "".join(child.content for child in following.children)
        first = anchor = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
        repeats = 0
        while anchor in found:
            repeats += 1
            anchor = f"{first}-{repeats}"
        found.add(anchor)
    return found


def broken_links(page):
    """A Markdown page's links and images, and in any file the paths such as docs/data.md#splits."""
    text = page.read_text(encoding="utf-8")
    links = [(ROOT, path) for path in re.findall(r"(?<![\w/.-])docs/[\w-]+\.md(?:#[\w-]+)?", text)]
    if page.suffix == ".md":
        for token in _tokens(text):
            target = token.attrs.get("href") or token.attrs.get("src")
            if target and not re.match(r"[a-z]+:", target):
                links.append((page.parent, unquote(target)))

    broken = []
    for folder, link in links:
        path, _, anchor = link.partition("#")
        file = folder / path if path else page
        if not file.exists() or (anchor and anchor not in anchors(file.read_text(encoding="utf-8"))):
            broken.append(link)
    return sorted(set(broken))
