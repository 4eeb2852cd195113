"""Chat templates: messages to text as transformers renders them, and that text to ids."""

import copy
import functools
import json
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from treadle.data.chat.endings import QUESTION, Ending, EndingFinder, Marker, Message
from treadle.data.chat.sandbox import Program
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.errors import InputError, notice
from treadle.settings.limits import MOST_EXAMPLE_CHARACTERS, MOST_MESSAGES
from treadle.storage.files import read_text

DEFAULT_TEMPLATE = r"""
{%- set opening = '<|im_start|>' if eos_token == '<|im_end|>' else '### ' %}
{%- if tools %}
    {{- opening + 'tools\n' }}
    {%- for tool in tools %}{{ tool | tojson + ('' if loop.last else '\n') }}{% endfor %}
    {{- eos_token + '\n' }}
{%- endif %}
{%- for message in messages %}
    {{- opening + message.role + '\n' }}
    {%- if message.reasoning_content %}{{ '<think>\n' + message.reasoning_content + '\n</think>\n' }}{% endif %}
    {{- message.content or '' }}
    {%- for call in message.tool_calls or [] %}
        {%- set shown = {'name': call.function.name, 'arguments': call.function.arguments} %}
        {{- ('\n' if message.content or not loop.first else '') + '<tool_call>' + shown | tojson + '</tool_call>' }}
    {%- endfor %}
    {{- eos_token + '\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ opening + 'assistant\n' }}{% endif %}
""".strip()

# Stand-ins for a special token: as the template wrote it, and as a message quoted it. Digits pass through every filter
# and normaliser unchanged, and these cannot be in the data. They never show in a result.
_CONTROL = str(10**23 + secrets.randbelow(10**23))
_QUOTED = str(10**23 + secrets.randbelow(10**23))


def with_template(tokenizer: Tokenizer, file: str | None = None) -> Tokenizer:
    """The tokenizer with the template in `file`, else its own, else the default. It is saved with the tokenizer."""
    if file is None and tokenizer.config.get("chat_template"):
        return tokenizer
    if file is not None and file != "default":
        source = read_text(Path(file).expanduser())
    elif tokenizer.eos_id is None:
        raise InputError(
            f"The tokenizer {tokenizer.name} has no end-of-text token, so nothing could end a reply. "
            "Start from a model whose tokenizer has one."
        )
    elif tokenizer.start_ids == [tokenizer.special_id("bos")]:
        source = "{{- bos_token }}\n" + DEFAULT_TEMPLATE
    else:
        source = DEFAULT_TEMPLATE
    if file is None:
        notice(
            "The model has no chat template, so it gets treadle's default: a line that names the role, the text, "
            f"then {tokenizer.special('eos')}."
        )
    config = tokenizer.config | {"chat_template": source}
    return Tokenizer(tokenizer.backend, config, tokenizer.name)


def variables_read(tokenizer: Tokenizer) -> set[str]:
    """The names that a caller can set and the tokenizer's chat templates look at."""
    names: set[str] = set()
    for source in _by_name(tokenizer.config["chat_template"]).values():
        names |= Program(source, f"The chat template of {tokenizer.name}", datetime.now()).variables_read()
    return names - {"messages", "add_generation_prompt"}


def writes_date(tokenizer: Tokenizer) -> bool:
    """Whether its chat template asks for today's date, as Llama 3.2's and SmolLM3's do."""
    sources = _by_name(tokenizer.config.get("chat_template") or {})
    return any("strftime_now" in source for source in sources.values())


class Template:
    """A tokenizer's chat template. Only what the template itself writes can become a special token."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        variables: Mapping[str, Any] | None = None,
        file: str | None = None,
        date: str | None = None,
    ) -> None:
        """`file` and the default are as for `with_template`. `date` stands in for today, as in 2026-01-31."""
        tokenizer = with_template(tokenizer, file)
        self.tokenizer = tokenizer
        self.name = f"The chat template {file}" if file else f"The chat template of {tokenizer.name}"
        self.sources = _by_name(tokenizer.config["chat_template"])
        variables = variables or {}
        for name in ("messages", "add_generation_prompt"):
            if name in variables:
                raise InputError(f"--template-kwargs cannot set {name}, which comes from the data. Leave it out.")
        roles = tokenizer.named_specials()
        self.variables = {"tools": None, "documents": None, **roles, **variables}
        # One moment for all renderings, or midnight could fall between a prompt and its reply.
        self._now = datetime.now() if date is None else _parsed_date(date)
        self._compiled = {name: Program(source, self.name, self._now) for name, source in self.sources.items()}
        self._added = tokenizer.backend.get_added_tokens_decoder()
        self._specials = {token.content: index for index, token in self._added.items() if token.special}
        for token in roles.values():
            index = tokenizer.backend.token_to_id(token)
            if index is not None:
                self._specials[token] = index
        longest_first = sorted(self._specials, key=len, reverse=True)
        spelled = "|".join(map(re.escape, longest_first)) or "(?!)"  # without any, a pattern that never matches
        self._special = re.compile(spelled)
        self._encoder = _StandInEncoder(tokenizer, self._specials)
        self._quotes_specials = True
        self._endings: dict[str, Ending] = {}
        self.targets_of_version_1 = False
        self._quoted_or_special = re.compile(rf"{_QUOTED}(?P<quoted>\d{{8}})|{spelled}")

    @property
    def cache_key(self) -> tuple[object, ...]:
        """What decides a conversation's text, beside the conversation."""
        day = self._now.date() if writes_date(self.tokenizer) else None
        return self.sources, self.variables, day

    def reading_specials(self) -> "Template":
        """For --special-tokens ids: a message that spells a special token gets that token."""
        template = copy.copy(self)
        template._quotes_specials = False
        return template

    def as_in_version_1(self) -> "Template":
        """For a stopped run of 0.1, which trained to the end of a rendering, and on tokens that span a prompt's end."""
        template = copy.copy(self)
        template.targets_of_version_1 = True
        return template

    def with_variables(self, variables: Mapping[str, Any] | None) -> "Template":
        """For rendering one record that has variables of its own."""
        if not variables:
            return self
        template = copy.copy(self)
        template.variables = self.variables | self._quoted(dict(variables))
        return template

    def render(self, messages: Sequence[Message], tools: Any = None, *, prompt: bool = False, place: str = "") -> str:
        """Text for `encode`, with stand-ins for its special tokens. `prompt` adds what opens the assistant's turn."""
        messages = [_with_reasoning(message) for message in messages]
        if self._takes_only_parts:
            messages = [_with_parts(message) for message in messages]
        try:
            try:
                text = self._run(messages, tools, prompt)
            except TypeError:  # DeepSeek's take a call's arguments only as JSON text
                text = self._run([_with_arguments_as_text(message) for message in messages], tools, prompt)
        except Exception as error:  # a template is a program, and can fail in any way
            where = f"{place}: " if place else ""
            raise InputError(
                f"{where}{self.name} cannot render this conversation: {error}. "
                "Change the conversation, or give another template with --template FILE."
            ) from error
        return self._quoted_or_special.sub(self._for_encoding, text)

    def spelled_out(self, rendered: str) -> str:
        """What `render` gave, as another program would write it: with the special tokens' own text."""
        return re.sub(
            rf"{_CONTROL}(\d{{8}})", lambda match: str(self.tokenizer.backend.id_to_token(int(match[1]))), rendered
        )

    def _run(self, messages: list[Message], tools: Any, prompt: bool) -> str:
        given: dict[str, Any] = {"messages": messages}
        if tools:
            given["tools"] = tools
        name = "tool_use" if tools and "tool_use" in self._compiled else "default"
        return self._compiled[name].render(self.variables | self._quoted(given) | {"add_generation_prompt": prompt})

    @functools.cached_property
    def _takes_only_parts(self) -> bool:
        """Some vision models' templates read a message's content only as a list of parts."""

        def shows(message: Message) -> bool:
            try:
                return QUESTION["content"] in self._run([message], None, prompt=True)
            except Exception:  # `render` reports it
                return False

        return not shows(QUESTION) and shows(_with_parts(QUESTION))

    def _for_encoding(self, match: re.Match[str]) -> str:
        """A special token that a message quoted becomes plain text again. One that the template wrote is disguised."""
        if match["quoted"]:
            return str(self.tokenizer.backend.id_to_token(int(match["quoted"])))
        return f"{_CONTROL}{self._specials[match[0]]:08}"

    def encode(self, texts: Sequence[str]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each rendered text, its ids [N] and the characters that each covers [N, 2]. Nothing is added."""
        return self._encoder.encode(texts)

    def ids(
        self, messages: Sequence[Message], tools: Any = None, *, prompt: bool = False, place: str = ""
    ) -> list[int]:
        text = self.render(messages, tools, prompt=prompt, place=place)
        if len(text) > MOST_EXAMPLE_CHARACTERS:
            raise too_long(place)
        ids, _ = next(self.encode([text]))
        return ids.tolist()

    def from_last_special(self, text: str) -> str:
        """The end of a rendered text, from its last special token on."""
        return text[max(text.rfind(_CONTROL), 0) :]

    @property
    def ending(self) -> Ending:
        """A template that ends no reply is refused."""
        key = repr(self.variables)  # a record may have its own
        if key not in self._endings:
            ending = EndingFinder(self.render, self._markers, self.tokenizer.eos_id).find()
            if ending is None:
                raise InputError(
                    f"{self.name} does not write a reply and then a special token of this vocabulary, so the model "
                    "could not learn to stop. Give a template that ends each reply with {{ eos_token }}, or "
                    "--template default."
                )
            self._endings[key] = ending
        return self._endings[key]

    @property
    def end_id(self) -> int:
        """The token that ends a reply."""
        return self.ending.stop_id

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """That token, and the one that ends a tool call if it is another."""
        call_stop_id = self.ending.call_stop_id
        if call_stop_id is None or call_stop_id == self.end_id:
            return (self.end_id,)
        return (self.end_id, call_stop_id)

    def _markers(self, text: str) -> list[Marker]:
        ids, spans = next(self.encode([text]))
        unknown_id = self.tokenizer.special_id("unk")
        markers = []
        for token, (start, stop) in zip(ids.tolist(), spans.tolist(), strict=True):
            if token == unknown_id and token != self.tokenizer.eos_id:
                continue
            special = token in self._specials.values()
            if special or (token in self._added and self._added[token].content.strip()):
                markers.append(Marker(token, start, stop, special))
        return markers

    def _quoted(self, value: Any) -> Any:
        if not self._quotes_specials:
            return value
        if isinstance(value, str):
            return self._special.sub(lambda match: f"{_QUOTED}{self._specials[match[0]]:08}", value)
        if isinstance(value, dict):
            return {self._quoted(key): self._quoted(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._quoted(item) for item in value]
        return value


class _StandInEncoder:
    """A copy of the tokenizer that knows special tokens only by their stand-ins.

    Making it takes about a second for a large vocabulary, so that waits until it is used, and the copies of a template
    share it.
    """

    def __init__(self, tokenizer: Tokenizer, specials: Mapping[str, int]) -> None:
        self.tokenizer = tokenizer
        self.specials = specials

    def encode(self, texts: Sequence[str]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        backend, real_ids = self._backend_and_real_ids
        for encoding in backend.encode_batch(texts, add_special_tokens=False):
            yield real_ids[encoding.ids], np.array(encoding.offsets, np.int64).reshape(-1, 2)

    @functools.cached_property
    def _backend_and_real_ids(self) -> tuple[tokenizers.Tokenizer, np.ndarray]:
        serialized = self.tokenizer.backend.to_str()
        if isinstance(self.tokenizer.backend.model, tokenizers.models.Unigram):
            # Unigram finds any piece that is spelled out, so the special ones get a score that never wins.
            described = json.loads(serialized)
            for entry in described["model"]["vocab"]:  # [piece, score]
                if entry[0] in self.specials:
                    entry[1] = -1e6
            serialized = json.dumps(described)
        backend = tokenizers.Tokenizer.from_str(serialized)
        backend.post_processor = tokenizers.processors.Sequence([])  # some trim the spaces from a token's span
        added = self.tokenizer.backend.get_added_tokens_decoder()
        stand_ins = {}
        originals = []
        for text, index in self.specials.items():
            token = added.get(index, tokenizers.AddedToken(text, normalized=False))
            options = {key: getattr(token, key) for key in ("lstrip", "rstrip", "single_word", "normalized")}
            stand_ins[index] = tokenizers.AddedToken(f"{_CONTROL}{index:08}", **options)
            originals.append(tokenizers.AddedToken(text, special=True, **options))
        backend.add_special_tokens(originals)
        backend.add_tokens(list(stand_ins.values()))
        backend.encode_special_tokens = True
        stand_in_ids: list[Any] = [backend.token_to_id(token.content) for token in stand_ins.values()]
        real_ids = np.arange(max([self.tokenizer.size, *stand_in_ids]) + 1, dtype=np.uint32)
        real_ids[stand_in_ids] = list(stand_ins)
        return backend, real_ids


class TooLong(InputError):
    """A conversation is beyond what is ever tokenized."""


def too_long(place: str) -> TooLong:
    where = f"{place}: " if place else ""
    return TooLong(
        f"{where}The conversation has more than {MOST_MESSAGES:,} messages or {MOST_EXAMPLE_CHARACTERS:,} characters, "
        "which is the limit. Shorten it."
    )


def _parsed_date(date: str) -> datetime:
    try:
        return datetime.fromisoformat(date)
    except ValueError:
        raise InputError(f"template_date is {date!r}. Write it as YEAR-MONTH-DAY, such as 2026-01-31.") from None


def _by_name(chat_template: Any) -> dict[str, str]:
    """A tokenizer has one template, or several in a table or a list."""
    if isinstance(chat_template, str):
        return {"default": chat_template}
    if isinstance(chat_template, list):
        return {entry["name"]: entry["template"] for entry in chat_template}
    return chat_template


def _with_reasoning(message: Message) -> Message:
    """Templates differ in what they call it."""
    reasoning = message.get("reasoning_content")
    return message if reasoning is None else {"thinking": reasoning, "reasoning": reasoning, **message}


def _with_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _with_arguments_as_text(message: Message) -> Message:
    calls = copy.deepcopy(message.get("tool_calls"))
    if not calls:
        return message
    for call in calls:
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return message | {"tool_calls": calls}
