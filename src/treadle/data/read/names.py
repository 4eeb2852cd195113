"""What files call each field, and which of a row's columns is therefore which."""

import functools
import re
from collections.abc import Mapping, Sequence

from treadle.data.read.values import Fields
from treadle.errors import SettingsError, suggestion

Names = Mapping[str, tuple[str, ...]]
"""Each field, and the names under which it is found, in order of preference."""

_REASONING = ("reasoning_content", "reasoning", "thinking")
_CONTEXT = ("context", "contexts", "passage")
_HISTORY = ("history", "chat_history", "conversation_history")
_MEDIA = (
    *("image", "images", "image_url", "image_urls", "image_path", "image_paths"),
    *("audio", "audios", "audio_url", "audio_path", "video", "videos", "video_url", "video_path"),
)

NAMES: Names = {
    # Documents and labelled texts
    "text": ("text", "sentence", "sentence1", "premise", "question1", "text1"),
    "text_pair": ("text_pair", "sentence2", "hypothesis", "question2", "text2"),
    "label": ("label", "category"),
    # Tokens
    "input_ids": ("input_ids",),
    "labels": ("labels",),
    "attention_mask": ("attention_mask",),
    "loss_mask": (
        *("loss_mask", "loss_masks", "label_mask", "labels_mask", "target_mask"),
        *("completion_mask", "response_mask", "assistant_mask", "assistant_masks", "assistant_tokens_mask"),
    ),
    "position_ids": ("position_ids",),
    "seq_lengths": ("seq_lengths",),
    # Dialogues
    "messages": ("messages", "conversations", "conversation", "contents"),
    "system": ("system", "system_prompt", "system_instruction", "system_message"),
    "tools": ("tools",),
    "functions": ("functions",),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "prompt": ("prompt", "question", "instruction", "problem", "query"),
    "instruction": ("instruction",),
    "question": ("question",),
    "input": ("input",),
    "context": _CONTEXT,
    "history": _HISTORY,
    "answer": ("answer", "completion", "response", "output", "solution"),
    "reasoning_content": _REASONING,
    "weight": ("weight", "loss_weight", "sample_weight"),
    "media": _MEDIA,
    # Preferences and problems
    "chosen": ("chosen", "preferred_output", "chosen_response", "response_chosen"),
    "rejected": ("rejected", "non_preferred_output", "rejected_response", "response_rejected"),
    "margin": ("margin",),
    "kto_tag": ("kto_tag",),
    "ground_truth": ("ground_truth", "reward_model"),
    # Multiple choice
    "choices": ("choices", "options", "endings"),
    "answer_key": ("answer_key", "answer_index", "answer_idx"),
    "goal": ("goal",),
    "sol1": ("sol1",),
    "sol2": ("sol2",),
    "ctx": ("ctx",),
    # Contexts
    "fields": ("fields",),
    "target": ("target", "answers"),
    "keep": ("keep",),
    # Any record
    "id": ("id",),
    "split": ("split", "data_split", "dataset_split"),
    "group": ("title",),
}

MESSAGE_NAMES: Names = {
    "role": ("role", "from"),
    "content": ("content", "value", "parts"),
    "tool_calls": ("tool_calls", "function_call", "function_calls"),
    "tool_call_id": ("tool_call_id",),
    "reasoning_content": _REASONING,
    "weight": ("weight", "loss", "loss_weight", "loss_mask", "train", "training", "trainable"),
    "masked": ("masked",),
    "media": _MEDIA,
    "unusable": ("mask", "train_detail", "chosen", "rejected", *_CONTEXT, *_HISTORY),
}

INNER_NAMES: Names = {
    # Parts of a message's content
    "type": ("type",),
    "text": ("text", "value", "thinking", "reasoning"),
    "thought": ("thought",),
    "weight": MESSAGE_NAMES["weight"],
    "function_call": ("function_call",),
    "function_response": ("function_response",),
    "result": ("content", "response"),
    "media": (*_MEDIA, "inline_data", "file_data"),
    # Tool calls
    "id": ("id", "tool_use_id"),
    "function": ("function",),
    "name": ("name",),
    "arguments": ("arguments", "args", "input", "parameters"),
    # Others
    "label": ("label",),
    "ground_truth": ("ground_truth",),
}
"""For the objects that are neither a record nor a message."""

_SEPARATOR = re.compile(r"(?<=[^\W_])[ _-](?=[^\W_])")


@functools.lru_cache(4096)
def folded(name: str) -> str:
    """The same for answer_key, answerKey and "Answer Key"."""
    return _SEPARATOR.sub("", name.strip()).casefold()


class Columns:
    """Which columns of an object hold which field: the user's word first, then the usual names."""

    def __init__(self, names: Names, given: Mapping[str, str], ignored: Sequence[str]) -> None:
        self.given = dict(given)
        self.find = functools.lru_cache(256)(self._find)
        self._ignored = {folded(name) for name in ignored}
        taken = self._ignored | {folded(name) for name in given.values()}
        self._candidates = {}
        for field, usual in names.items():
            self._candidates[field] = [name for name in map(folded, usual) if name not in taken]
        for field, name in given.items():
            self._candidates[field] = [folded(name)]

    def _find(self, columns: tuple[str, ...]) -> dict[str, list[str]]:
        """For each field that these columns hold, their names as the file spells them, the preferred one first."""
        spellings: dict[str, list[str]] = {}
        for column in columns:
            spellings.setdefault(folded(column), []).append(column)
        found: dict[str, list[str]] = {}
        for field, candidates in self._candidates.items():
            for name in candidates:
                if name in spellings:
                    found.setdefault(field, []).extend(spellings[name])
        return found


class Naming:
    """What --columns says, for a record, for its messages and for the other objects within it."""

    def __init__(self, mappings: Sequence[str]) -> None:
        of_record = {}
        of_message = {}
        ignored = []
        for mapping in mappings:
            field, _, name = map(str.strip, mapping.partition("="))
            if not name:
                raise SettingsError(f"--columns {mapping}: expected FIELD=NAME, such as prompt=src.")
            if field in _REASONING:
                field = "reasoning_content"
            if field == "ignore":
                ignored.append(name)
            elif field in ("role", "content"):
                of_message[field] = name
            elif field in NAMES:
                of_record[field] = name
            else:
                advice = suggestion(field, [*NAMES, "role", "content", "ignore"])
                raise SettingsError(f"--columns {mapping}: there is no field {field!r}. {advice}")
        self.record = Columns(NAMES, of_record, ignored)
        self.message = Columns(MESSAGE_NAMES, of_message, ignored)
        self.has_usual_messages = not of_message and not ignored
        self.item = Columns(NAMES, {}, ignored)
        """For a record within a record."""
        self.inner = Columns(INNER_NAMES, {}, ignored)
        self.outer_names = {folded(name.partition(".")[0]) for name in of_record.values() if "." in name}
        """The columns that a mapping such as text=meta.body reaches into."""

    def flattened(self, row: Fields) -> Fields:
        """With OUTER.INNER for each field within those columns."""
        if not self.outer_names:
            return row
        flat = {}
        for name, value in row.items():
            if isinstance(value, dict) and folded(name) in self.outer_names:
                flat.update({f"{name}.{key}": inner for key, inner in value.items()})
            else:
                flat[name] = value
        return flat
