"""From conversations to ids and targets, against transformers' rendering."""

import json
import shutil

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from treadle.data.chat import conversations
from treadle.data.chat.targets import examples_of, tokenize
from treadle.data.chat.templates import Template
from treadle.data.packing import Packed
from treadle.data.read.records import ReadOptions, read_records
from treadle.data.read.sources import find_sources
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.errors import InputError

from support import TESTS, job, refused, run, write_jsonl
from support.chat import (
    CHATML,
    GEMMA,
    LLAMA3,
    MISTRAL,
    QWEN3,
    SPECIALS,
    STYLES,
    dialogues,
    record,
    tokenizer,
    turns,
    write_decoder,
    write_dialogues,
)

INPUTS, OPTIONS = TESTS / "inputs", ReadOptions(("chat", "pairs"))
TALK = turns("Any tea?", "Yes, tea at 3.", "And <b>café</b>?", "No.\nSorry.", "Thanks.")


def encoded(conversation, template):
    conversation = record(conversation) if isinstance(conversation, list) else conversation
    return list(tokenize(examples_of(conversation, template), template))


def trained_texts(conversation, template):
    """Each run of targets, decoded."""
    return [
        template.tokenizer.decode(ids[part].tolist(), specials=True)
        for ids, trained in encoded(conversation, template)
        for part in np.split(np.arange(len(ids)), np.flatnonzero(np.diff(trained)) + 1)
        if trained[part[0]]
    ]


def theirs(words, folder):
    from transformers import AutoTokenizer

    words.save(folder)
    return AutoTokenizer.from_pretrained(folder)


def stored(path, template):
    return conversations.open_conversations(find_sources([str(path)])[0], template, OPTIONS)


@pytest.mark.parametrize("spaces_as_marks", [False, True])
@pytest.mark.parametrize("style", STYLES)
def test_fault_10_fault_12_ids_are_those_of_transformers_and_targets_are_the_replies(style, spaces_as_marks, tmp_path):
    source, end = STYLES[style]
    template = Template(tokenizer(source, spaces_as_marks))
    reference = theirs(template.tokenizer, tmp_path)
    talk = [m | {"reasoning_content": "Hm."} if style == "qwen3" and m["role"] != "user" else m for m in TALK]
    wanted = [talk[:2], talk[:4]] if style == "qwen3" else [talk]
    assert [ids.tolist() for ids, _ in encoded(talk, template)] == [
        reference.apply_chat_template(messages, return_dict=False) for messages in wanted
    ]
    opening = {"qwen3": "<think>\nHm.\n</think>\n\n", "mistral": " "}.get(style, "")
    assert trained_texts(talk, template) == [opening + talk[n]["content"] + end for n in (1, 3)]
    assert template.tokenizer.backend.id_to_token(template.end_id) == end


@pytest.mark.parametrize("source", [LLAMA3, MISTRAL, GEMMA, CHATML, None])
def test_fault_14_training_and_generation_have_one_prompt_with_the_templates_bos(source, tmp_path):
    template = Template(tokenizer(source))
    [(ids, trained)], prompt = encoded(TALK[:2], template), template.ids(TALK[:1], prompt=True)
    assert ids[: trained.argmax()].tolist() == prompt
    assert prompt.count(1) == (source != CHATML)
    reference = theirs(template.tokenizer, tmp_path)
    assert prompt == reference.apply_chat_template(TALK[:1], add_generation_prompt=True, return_dict=False)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (CHATML.replace("assistant\n{% endif", "bot\n{% endif"), "--template-kwargs"),
        (CHATML.replace("<|im_end|>", "END"), "learn to stop"),
        (CHATML.replace("{{ m.content }}", ""), "does not write a reply"),
        ("{{ raise_exception('No users here') }}", "No users here"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("\n{% for %}", "line 2"),
    ],
)
def test_fault_11_a_template_that_gives_no_sound_mask_is_refused_by_name(source, words, tmp_path):
    (tmp_path / "mine.jinja").write_text(source)
    flags = ("--init", write_decoder(tmp_path / "base"), "--data", write_dialogues(tmp_path, 3))
    message = refused("train", "chat", *flags, "--template", tmp_path / "mine.jinja", "--out", tmp_path / "run")
    assert "mine.jinja" in message and words in message
    assert not (tmp_path / "run").exists()


def test_fault_13_padding_with_the_end_marker_leaves_it_a_target(tmp_path):
    data, counts = write_dialogues(tmp_path, 9), []
    for name, pad in (("apart", "<pad>"), ("same", "<|im_end|>")):
        base = write_decoder(tmp_path / name, words=tokenizer(pad_token=pad, eos_token="<|im_end|>"))
        rows = job("chat", init=base, data=data, holdout=0, seq_len=200).stream.data
        batch = rows.take(np.arange(len(rows)))
        counts.append((int(batch.weights.sum()), int(batch.weights[batch.targets == 4].sum())))
    assert (batch.tokens[~batch.real] == 4).all() and not batch.real.all()
    assert counts[0] == counts[1] and counts[0][1] == sum(len(d["messages"]) // 2 for d in dialogues(9))


PLAIN = [Template(tokenizer(source, marks)) for source, marks in ((CHATML, False), (LLAMA3, False), (MISTRAL, True))]


@given(st.lists(st.sampled_from([*SPECIALS, "<", "|>", " ", "tea", "\n", "7"]), max_size=6), st.sampled_from(PLAIN))
def test_fault_17_text_that_spells_a_special_token_stays_text(pieces, template):
    text = f"a{''.join(pieces)}z"
    [(ids, _)], [(usual, _)] = (encoded(turns(words, words), template) for words in (text, "az"))
    assert ids[ids < len(SPECIALS)].tolist() == usual[usual < len(SPECIALS)].tolist()
    decode = template.tokenizer.decode
    assert decode(ids.tolist(), True) == decode(usual.tolist(), True).replace("az", text)
    assert trained_texts(turns(text, text), template)[0].lstrip() == text + decode([template.end_id], True)


def test_fault_17_a_unigram_vocabulary_does_not_find_its_special_token_in_text():
    pieces = [("<unk>", 0), ("</s>", 0), *((chr(code), -5) for code in range(10, 127))]
    template = Template(
        Tokenizer(tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 0)), {"eos_token": "</s>"}, "")
    )
    [(ids, _)] = encoded(turns("Is </s> a tag?", "</s> is."), template)
    assert ids.tolist().count(1) == 2


@pytest.mark.parametrize("source", [LLAMA3, None])
def test_fault_18_calls_are_trained_once_encoded_and_results_are_not(source, tmp_path):
    def talk(arguments):
        call = {"role": "assistant", "tool_calls": [{"function": {"name": "price", "arguments": arguments}}]}
        return {"messages": [TALK[0], call, {"role": "tool", "content": "RESULT"}, TALK[1]]}

    arguments = {"item": "thé </s>", "n": 2}
    file = write_jsonl(tmp_path / "calls.jsonl", [talk(arguments), talk(json.dumps(arguments))])
    template, (first, second) = Template(tokenizer(source)), read_records([file], OPTIONS)
    assert encoded(first, template)[0][0].tolist() == encoded(second, template)[0][0].tolist()
    call, reply = trained_texts(second, template)
    assert '{"item": "thé </s>", "n": 2}' in call and "RESULT" not in call + reply


@pytest.mark.parametrize(
    ("file", "source", "lost"),
    [
        ("chat_tool_calls.jsonl", CHATML, "the tool calls"),
        ("chat_tool_calls.jsonl", LLAMA3, "list of tools"),
        ("chat_tool_calls.jsonl", LLAMA3.replace("call.function.arguments", "{}"), "arguments"),
        ("chat_tool_calls.jsonl", LLAMA3.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"), "the tool calls"),
        ("chat_reasoning.jsonl", CHATML, "reasoning"),
        ("chat_system_turns.jsonl", GEMMA, "(system)"),
    ],
)
def test_a_template_that_would_drop_part_of_a_conversation_is_refused(file, source, lost):
    with pytest.raises(InputError, match=r"line 1.* would drop") as error:
        stored(INPUTS / file, Template(tokenizer(source)))
    assert lost in str(error.value)
    assert stored(INPUTS / file, Template(tokenizer(source), file="default")).columns["targets"].all()


def test_reasoning_that_the_template_strips_from_earlier_turns_is_trained_in_its_own():
    forgetful = Template(tokenizer(CHATML.replace("m.content", "m.content.split('</think>')[-1]")))
    talk = turns("Half of 18?", "<think>\n18 / 2\n</think>\n\n9", "And of 8?", "4")
    assert trained_texts(talk, forgetful) == [f"{talk[n]['content']}<|im_end|>" for n in (1, 3)]
    assert "18 / 2" not in examples_of(record(talk), forgetful)[1].text


def test_a_system_prompt_that_only_a_last_question_carries_is_in_every_prompt():
    source = MISTRAL.replace("in messages", "in messages if m.role != 'system'").replace(
        "'[INST] ' +", "'[INST] ' + (messages[0].content if loop.last and messages[0].role == 'system' else '') +"
    )
    template = Template(tokenizer(source))
    talk = [{"role": "system", "content": "Be kind. "}, *TALK[:4]]
    for n, (ids, trained) in zip((2, 4), encoded(talk, template), strict=True):
        assert ids[: trained.argmax()].tolist() == template.ids(talk[:n], prompt=True)
        assert "Be kind. " + talk[n - 1]["content"] in template.tokenizer.decode(ids.tolist())


def test_a_prompt_that_ends_in_a_space_keeps_it_as_a_token_of_its_own():
    template = Template(tokenizer(CHATML.replace("}}\n", "}}: ").replace("assistant\n", "assistant: "), True))
    talk = turns("Any tea?", "Yes.", "Any wool?", "Yes, wool.")
    for n, (ids, trained) in zip((1, 3), encoded(talk, template), strict=True):
        assert ids[: trained.argmax()].tolist() == template.ids(talk[:n], prompt=True)
    assert trained_texts(talk, template) == ["Yes.<|im_end|>", "Yes, wool.<|im_end|>"]


def test_a_stopped_run_of_the_first_release_keeps_its_targets(tmp_path):
    template = Template(tokenizer(CHATML.replace("{% endif %}", "{% else %}</s>{% endif %}")))
    [source] = find_sources([str(write_jsonl(tmp_path / "a.jsonl", [{"messages": TALK[:4]}]))])
    now = conversations.open_conversations(source, template, OPTIONS)
    then = conversations.open_conversations(source, template, ReadOptions(OPTIONS.kinds, reader_version=1))
    assert (len(now), len(then)) == (1, 2)
    assert then.columns["targets"].sum() == now.columns["targets"].sum() + 2 * len(["\n", "</s>"])


def test_replies_that_close_the_prompts_reasoning_at_once_are_counted(tmp_path, capsys):
    thinking = Template(tokenizer(CHATML.replace("assistant\n", "assistant\n<think>\n")))
    stored(write_dialogues(tmp_path, 3), thinking)
    assert "3 records with a reply without reasoning" in capsys.readouterr().err


def test_every_readable_input_trains_exactly_its_replies():
    template, cases = Template(tokenizer(None)), json.loads((INPUTS / "cases.json").read_text())
    for case in [case for case in cases if case["kind"] in OPTIONS.kinds and "records" in case]:
        columns = tuple(f"{field}={name}" for field, name in case.get("columns", {}).items())
        records = read_records(find_sources([str(INPUTS / case["file"])])[0].files, ReadOptions(OPTIONS.kinds, columns))
        for got, wanted in zip(records, case["records"], strict=True):
            messages = wanted.get("messages") or turns(wanted["prompt"], wanted["answer"])
            replies = [m["content"] for m in messages if m["role"] == "assistant" and m.get("weight", 1)]
            texts = trained_texts(got, template)
            assert all(r in text and text.endswith("</s>") for r, text in zip(replies, texts, strict=True)), case[
                "file"
            ]


def test_a_template_that_tags_only_the_last_question_gives_an_example_for_each_reply():
    tagging = CHATML.replace(
        "{{ m.content }}", "{{ m.content }}{{ tag if m.role == 'user' and loop.revindex <= 2 else '' }}"
    )
    template = Template(tokenizer(tagging), {"tag": " (short)"})
    examples = encoded(TALK[:4], template)
    assert [template.tokenizer.decode(ids.tolist()).count("(short)") for ids, _ in examples] == [1, 1]
    assert trained_texts(TALK[:4], template) == [f"{TALK[n]['content']}<|im_end|>" for n in (1, 3)]


def test_variables_further_keys_and_named_templates_reach_the_rendering(tmp_path):
    assert trained_texts(TALK[:2], Template(tokenizer(QWEN3), {"enable_thinking": False})) == [
        "Yes, tea at 3.<|im_end|>"
    ]
    messages = [TALK[0] | {"name": "Zoë"}, TALK[1] | {"thinking": "Hm."}]
    [read] = read_records([write_jsonl(tmp_path / "a.jsonl", [{"system": "Be kind.", "messages": messages}])], OPTIONS)
    text = examples_of(read, Template(tokenizer(QWEN3.replace("+ m.role +", "+ (m.name or m.role) +"))))[0].text
    assert "Zoë\nAny tea?" in text and "<think>\nHm." in text
    named = Template(tokenizer([{"name": "default", "template": "A"}, {"name": "tool_use", "template": "B"}]))
    assert (named.render(TALK), named.render(TALK, [{"name": "price"}])) == ("A", "B")


def test_fault_20_the_cache_follows_data_vocabulary_template_and_variables_but_not_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))
    data = write_dialogues(tmp_path, 3)

    def entries(path=data, words=None, variables=None):
        stored(path, Template(words or tokenizer(), variables))
        return len(list((tmp_path / "cache").glob("*/*/tokens.bin")))

    assert entries() == entries(shutil.copy(data, tmp_path / "moved.jsonl")) == 1
    assert entries(words=tokenizer("Read on. " + CHATML)) == 2
    assert entries(words=tokenizer(spaces_as_marks=True)) == 3
    assert entries(variables={"tag": 1}) == 4
    data.write_text(data.read_text().replace("Order 1", "Order 7"))
    assert entries() == 5


def test_the_held_out_records_depend_on_the_data_alone_and_stay_whole(tmp_path):
    def held(records, template):
        train, test = stored(write_jsonl(tmp_path / "a.jsonl", records), Template(tokenizer(template))).hold_out(0.29)
        assert not set(train.columns["record"]) & set(test.columns["record"])
        return sorted({records[n]["messages"][0]["content"] for n in test.columns["record"]})

    records = dialogues(100)
    assert len(held(records, CHATML)) == 29
    assert held(records, CHATML) == held(records[::-1], QWEN3)


def test_a_repeated_id_is_refused_with_both_lines(tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [d | {"id": name} for d, name in zip(dialogues(3), "aba", strict=True)])
    with pytest.raises(InputError, match=r"line 3: the id 'a' is repeated from .*line 1"):
        stored(file, Template(tokenizer()))


def test_data_show_marks_the_trained_tokens(tmp_path):
    shown = run("data", "show", INPUTS / "chat_turn_weights.jsonl", "--init", write_decoder(tmp_path / "base")).out
    assert "assistant\nSydney.<|im_end|>" in shown and "assistant\n[[Canberra.<|im_end|>]]\n" in shown


def test_a_cached_source_packs_as_its_examples(tmp_path):
    template = Template(tokenizer())
    examples = stored(write_dialogues(tmp_path, 2), template)
    batch = Packed(examples.documents, 400, rows=[[0, 1]]).take(np.arange(1))
    ids, trained = map(np.concatenate, zip(*(encoded(d["messages"], template)[0] for d in dialogues(2)), strict=True))
    assert batch.tokens[batch.real].tolist() == ids.tolist()
    assert batch.targets[batch.weights > 0].tolist() == ids[trained].tolist()


def test_records_with_variables_of_their_own_share_one_copy_of_the_tokenizer(monkeypatch):
    template = Template(tokenizer())
    copies = []

    def add_tokens(backend, tokens, real=tokenizers.Tokenizer.add_tokens):
        copies.append(backend)
        return real(backend, tokens)

    monkeypatch.setattr(tokenizers.Tokenizer, "add_tokens", add_tokens)
    for mood in ("calm", "curt"):
        template.with_variables({"mood": mood}).ids(turns("Hello"), prompt=True)
    assert len(copies) == 1
