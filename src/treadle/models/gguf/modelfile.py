"""Ollama's Modelfile. Ollama runs Go templates, not Jinja, so one is worked out from what the chat template writes."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from treadle.data.chat.templates import Template
from treadle.errors import InputError, notice

_SAMPLING = {"temperature": "temperature", "top_p": "top_p", "top_k": "top_k", "repetition_penalty": "repeat_penalty"}
"""From the keys of generation_config.json to Ollama's."""
_MARK = "TreadleMessage"


class Separators(NamedTuple):
    """What a chat template writes between the messages' texts."""

    start: str
    before_reply: str
    after_reply: str
    end: str
    """After the last question, so that the reply comes next."""
    around_system: tuple[str, str] | None
    """In place of `start`, before and after a system message. None if the template does not begin with one."""


def modelfile(
    file_name: str, template: Template | None, start_token: str, stops: Sequence[str], generation: Mapping[str, Any]
) -> str:
    """`start_token` is what Ollama itself puts before a prompt, if anything."""
    lines = [f'FROM "./{file_name}"' if " " in file_name else f"FROM ./{file_name}"]
    separators = None if template is None else find_separators(template)
    if template is None:
        lines.append('TEMPLATE """{{ .Prompt }}"""')
    elif separators is not None:
        lines.append(f'TEMPLATE """{_go_template(separators, start_token)}"""')
    else:
        notice(
            "Warning: the chat template could not be put in Ollama's form, so the Modelfile has no TEMPLATE. "
            "Add one before using Ollama. llama.cpp runs the template in the GGUF file as it is."
        )
    lines += [f'PARAMETER stop "{stop}"' for stop in stops]
    generation = {"repetition_penalty": 1.0, **generation}  # Ollama's own default is a penalty
    lines += [f"PARAMETER {name} {generation[key]}" for key, name in _SAMPLING.items() if generation.get(key)]
    return "\n".join(lines) + "\n"


def find_separators(template: Template) -> Separators | None:
    """None unless the same separators make conversations of one, two and three questions."""
    pieces = _pieces(template, "user", "assistant", "user")
    if pieces is None:
        return None
    start, before_reply, after_reply, end = pieces
    if _pieces(template, "user") != [start, end]:
        return None
    longer = _pieces(template, "user", "assistant", "user", "assistant", "user")
    if longer != [start, before_reply, after_reply, before_reply, after_reply, end]:
        return None
    with_system = _pieces(template, "system", "user", "assistant", "user")
    if with_system is None or with_system[2:] != pieces[1:]:
        notice("The chat template has no system turn, so in Ollama a system message goes before the first question.")
        return Separators(start, before_reply, after_reply, end, None)
    return Separators(start, before_reply, after_reply, end, (with_system[0], with_system[1]))


def _pieces(template: Template, *roles: str) -> list[str] | None:
    """The prompt for such a conversation, cut at the messages. None if it does not hold each of them, in order."""
    messages = [{"role": role, "content": f"{_MARK}{number}"} for number, role in enumerate(roles)]
    try:
        text = template.spelled_out(template.render(messages, prompt=True))
    except InputError:
        return None
    if re.findall(rf"{_MARK}\d", text) != [message["content"] for message in messages]:
        return None
    return re.split(rf"{_MARK}\d", text)


def _go_template(separators: Separators, start_token: str) -> str:
    before_system, after_system = separators.around_system or (separators.start, "\n\n")
    lines = [
        "{{- if .System }}",
        _literal(before_system.removeprefix(start_token)) + "{{ .System }}" + _literal(after_system),
        "{{- else }}",
        _literal(separators.start.removeprefix(start_token)),
        "{{- end }}",
        '{{- $last := "" }}',
        "{{- range .Messages }}",
        '{{- if eq .Role "user" }}',
        '{{- if eq $last "assistant" }}' + _literal(separators.after_reply) + "{{ end }}",
        "{{- .Content }}{{ $last = .Role }}",
        '{{- else if eq .Role "assistant" }}',
        _literal(separators.before_reply) + "{{ .Content }}{{ $last = .Role }}",
        "{{- end }}",
        "{{- end }}",
        '{{- if eq $last "user" }}' + _literal(separators.end) + "{{ end }}",
    ]
    return "\n".join(lines)


def _literal(text: str) -> str:
    """As a quoted string, so that neither its spaces nor its braces mean anything to Go."""
    return "{{- " + json.dumps(text, ensure_ascii=False) + " }}"
