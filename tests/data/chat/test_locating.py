"""Long conversations: the shortcut gives what the definition does, and what is far too long costs little."""

import numpy as np
import pytest

from treadle.data.chat import locating
from treadle.data.chat.conversations import count_dropped, open_conversations
from treadle.data.chat.judged_rows import open_replies
from treadle.data.chat.targets import examples_of
from treadle.data.chat.templates import Template
from treadle.data.read.records import ReadOptions
from treadle.data.read.sources import find_sources
from treadle.errors import InputError

from support import chat, run, write_jsonl
from support.chat import CHATML, QWEN3, record, turns

NUMBERED = CHATML.replace("{{ m.role }}\n", "{{ m.role }}\n{{ loop.index if m.role == 'user' }}")
FORGETFUL = CHATML.replace("in messages", "in messages[-30:]")
STRIPPING = CHATML.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]")


def talk(count):
    return turns(*(f"Order {n}, at {n % 7}." for n in range(count)))


@pytest.fixture
def work(monkeypatch):
    """Counts the messages that are rendered, and the characters that are tokenized."""
    done = {"messages": 0, "characters": 0}

    def render(template, messages, *more, real=Template.render, **options):
        done["messages"] += len(messages)
        return real(template, messages, *more, **options)

    def encode(template, texts, real=Template.encode):
        done["characters"] += sum(map(len, texts))
        return real(template, texts)

    monkeypatch.setattr(Template, "render", render)
    monkeypatch.setattr(Template, "encode", encode)
    return done


def opened(path, source, *limit):
    return open_conversations(find_sources([str(path)])[0], Template(chat.tokenizer(source)), ReadOptions(), *limit)


@pytest.mark.parametrize("source", [NUMBERED, FORGETFUL, STRIPPING, chat.MISTRAL, chat.LLAMA3])
def test_the_shortcut_gives_what_the_definition_does(source, monkeypatch):
    messages = talk(44)
    if source == STRIPPING:
        messages[25]["content"] = "<think>Well.</think>Yes."
    if source != FORGETFUL:  # which is refused for any conversation that is not plain
        messages[29]["weight"] = 0
    template = Template(chat.tokenizer(source))
    quick = examples_of(record(messages), template)
    monkeypatch.setattr(locating, "FEW_REPLIES", 100)
    assert quick == examples_of(record(messages), template)
    assert len(quick) == {FORGETFUL: 22, STRIPPING: 21}.get(source, 1)  # one for each trained reply, or one in all


def test_the_work_follows_the_turns(work):
    [example] = examples_of(record(talk(600)), Template(chat.tokenizer()))
    assert len(example.replies) == 300
    assert work["messages"] < 15 * 600  # by the definition it is 300 for each


@pytest.mark.parametrize("source", [CHATML, QWEN3], ids=["whole", "by reply"])
def test_what_is_far_too_long_is_counted_as_if_it_had_been_tokenized(source, work, tmp_path, monkeypatch):
    monkeypatch.setattr("treadle.data.chat.conversations.LEAST_LIMIT", 1)
    long_message = turns("Hello", "Hi", "word " * 20_000, "No.")
    records = [{"messages": messages} for messages in (talk(4), long_message, talk(120))]
    path = write_jsonl(tmp_path / "chats.jsonl", records)
    quick = opened(path, source, 64)
    characters = work["characters"]
    exact = opened(path, source)  # the store of the lower limit does not serve
    assert work["characters"] > 2.5 * characters and exact.lengths.max() < 2**20
    assert count_dropped([quick], 64) == count_dropped([exact], 64)
    assert quick.usable(64).fingerprint == exact.usable(64).fingerprint
    assert np.array_equal(quick.columns["record_hash"], exact.columns["record_hash"])


def test_beyond_the_fixed_limits_a_conversation_is_never_tokenized(work, tmp_path):
    huge = "word " * 900_000
    records = [{"messages": messages} for messages in (talk(4), turns(huge, "No."), talk(16_386))]
    assert count_dropped([opened(write_jsonl(tmp_path / "a.jsonl", records), CHATML)], 2**24)[0]["too_long"] == 2

    template = Template(chat.tokenizer())
    pairs = [{"prompt": prompt, "chosen": "Yes.", "rejected": "No."} for prompt in (huge, "Hello")]
    [source] = find_sources([str(write_jsonl(tmp_path / "b.jsonl", pairs))])
    assert len(open_replies(source, template, ReadOptions(kinds=("preference",)))) == 1
    with pytest.raises(InputError, match="4,194,304 characters"):
        template.ids(turns(huge), prompt=True)
    assert work["characters"] < 10_000


def test_a_run_drops_it_and_resumes_with_an_empty_cache(work, tmp_path, monkeypatch):
    data = write_jsonl(tmp_path / "a.jsonl", [*chat.dialogues(30), {"messages": turns("word " * 100_000, "No.")}])
    words = ["train", "chat", "--init", chat.write_decoder(tmp_path / "base"), "--data", data, "--steps", 2]
    words += ["--sample-replies", 0, "--out", tmp_path / "run"]
    assert "dropped 1 longer than 512 tokens" in run(*words, "--stop-after", 1).err
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))
    assert "Resuming" in run(*words).err
    assert work["characters"] < 200_000
