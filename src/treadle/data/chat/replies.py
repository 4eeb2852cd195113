"""One reply as it is trained: the prompt that the model sees in use, then what it must write, through its stop token.

Usually the template's rendering of the conversation is just that. Where it is not, the reply is put together here.
"""

from dataclasses import dataclass, replace
from typing import Any

from treadle.data.chat.endings import QUESTION, Message
from treadle.data.chat.templates import Template
from treadle.errors import InputError

_PLACEHOLDER = "zqplaceholderqz"
_OPEN = "<think>"
_CLOSE = "</think>"
_THINKING_SWITCHES = ("thinking", "enable_thinking")


@dataclass(frozen=True)
class Reply:
    prompt: str
    text: str
    """What is trained."""
    after: str = ""
    """What the template writes after the stop token."""

    @property
    def thinks_nothing(self) -> bool:
        """The prompt asks for reasoning, and the reply closes it at once."""
        return self.prompt.rstrip().endswith(_OPEN) and self.text.lstrip().startswith(_CLOSE)


@dataclass(frozen=True)
class ReplyWriter:
    template: Template
    tools: Any
    place: str

    def render(self, messages: list[Message], prompt: bool = False) -> str:
        return self.template.render(messages, self.tools, prompt=prompt, place=self.place)

    def reply(self, history: list[Message], message: Message) -> Reply:
        prompt = self.render(history, prompt=True)
        written = self._continuation(history, prompt, message)
        thought, bare = _split_thought(message)
        if written is None or (thought and not self._keeps_thought(history, prompt, message)):
            written = self._put_together(history, prompt, thought, bare) or written
        if written is None and thought:
            written = self._with_thought_as_text(history, prompt, message)
        if written is None:
            raise InputError(
                f"{self.place}: {self.template.name} opens a reply in one way when it prompts for it and in another "
                f"in message {len(history) + 1}, so the model would train on what it is never asked. Set the "
                "template's variables with --template-kwargs (template_kwargs), or give another with --template FILE."
            )

        ending = self.template.ending
        missing = ending.missing_after_calls if message.get("tool_calls") else ending.missing
        if missing:
            return Reply(prompt, written + missing)
        text = written.rstrip()
        if not self.template.targets_of_version_1:
            text = text.removesuffix(ending.surplus).rstrip()
        return Reply(prompt, text, written[len(text) :])

    def _continuation(self, history: list[Message], prompt: str, message: Message) -> str | None:
        """What the template writes after the prompt, or None if it does not begin this message so."""
        through = self.render([*history, message])
        if through.rstrip().startswith(prompt):
            return through[len(prompt) :]
        # Some templates write earlier turns otherwise once a reply follows: Mistral's then leaves out the system
        # prompt. The reply itself is the same after any conversation whose prompt ends alike.
        short_prompt = self.render([QUESTION], prompt=True)
        if prompt.endswith(self.template.from_last_special(short_prompt)):
            through = self.render([QUESTION, message])
            if through.rstrip().startswith(short_prompt):
                return through[len(short_prompt) :]
        return None

    def _keeps_thought(self, history: list[Message], prompt: str, message: Message) -> bool:
        if message.get("reasoning_content"):
            marked = message | {"reasoning_content": _PLACEHOLDER}
        else:
            marked = message | {"content": message["content"].replace(_CLOSE, _PLACEHOLDER + _CLOSE, 1)}
        return _PLACEHOLDER in (self._continuation(history, prompt, marked) or "")

    def _put_together(self, history: list[Message], prompt: str, thought: str, bare: Message) -> str | None:
        """For a prompt that opens or closes the reasoning, where the template's own reply does not."""
        thinking = self._continuation(history, prompt, bare | {"reasoning_content": _PLACEHOLDER}) or ""
        prompt_opens_it = thinking.startswith(_PLACEHOLDER)
        if prompt_opens_it or (thought and _PLACEHOLDER in thinking):
            return thinking.replace(_PLACEHOLDER, thought, 1)

        plain = self.render([*history, {"role": "assistant", "content": _PLACEHOLDER}])
        if _PLACEHOLDER not in plain:
            return None
        opening = plain.partition(_PLACEHOLDER)[0]
        through = self.render([*history, bare])
        answer = _after_shared_start(through, opening)
        if prompt.endswith(_OPEN + "\n"):
            return f"{thought}\n{_CLOSE}\n\n{answer}"
        if prompt.endswith(_OPEN):
            return f"{thought}{_CLOSE}{answer}"
        if not thought:
            return answer if prompt.startswith(opening.rstrip()) else None
        if prompt == opening and not prompt.rstrip().endswith(_CLOSE) and self._strips_thoughts():
            return f"{_OPEN}\n{thought}\n{_CLOSE}\n\n{answer}"
        return None

    def _with_thought_as_text(self, history: list[Message], prompt: str, message: Message) -> str:
        """To a template with other markers for reasoning, such as Gemma 4's, <think> is ordinary text."""
        written = self._put_together(history, prompt, "", message) or ""
        if message.get("reasoning_content") or not written.startswith(message["content"].strip()):
            raise self.dropping("reasoning")
        return written

    def _strips_thoughts(self) -> bool:
        """As the first R1 templates do: their models open the reasoning themselves."""
        reply = {"role": "assistant", "content": f"{_OPEN}{_PLACEHOLDER}{_CLOSE}Goodbye"}
        return _PLACEHOLDER not in self.render([QUESTION, reply])

    def dropping(self, part: str) -> InputError:
        advice = "Give one that keeps all of it: --template FILE, or --template default."
        if part == "reasoning":
            for switch in _THINKING_SWITCHES:
                switched = replace(self, template=self.template.with_variables({switch: True}))
                if switched._takes_reasoning() and not self._takes_reasoning():
                    advice = f"Turn reasoning on with --template-kwargs {switch}=true."
        return InputError(f"{self.place}: {self.template.name} would drop the {part} of this conversation. {advice}")

    def _takes_reasoning(self) -> bool:
        prompt = self.render([QUESTION], prompt=True)
        bare = {"role": "assistant", "content": "Goodbye"}
        return self._put_together([QUESTION], prompt, "Well.", bare) is not None


def _after_shared_start(text: str, other: str) -> str:
    for place, (character, others) in enumerate(zip(text, other, strict=False)):
        if character != others:
            return text[place:]
    return text[len(other) :]


def _split_thought(message: Message) -> tuple[str, Message]:
    """A message's reasoning, from its field or from the start of its text, and the message without it."""
    bare = {key: value for key, value in message.items() if key not in ("reasoning_content", "reasoning", "thinking")}
    if message.get("reasoning_content"):
        return message["reasoning_content"], bare
    thought, closed, answer = message["content"].partition(_CLOSE)
    if not closed:
        return "", message
    return thought.strip().removeprefix(_OPEN).strip(), bare | {"content": answer.lstrip("\n")}
