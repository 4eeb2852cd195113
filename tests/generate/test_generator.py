"""Many sequences at once, against one at a time and against no cache, for every family of decoder."""

import json
import random
from dataclasses import replace

import pytest
import torch

import treadle
from treadle.batch import Batch
from treadle.generate.generator import Generator, Request
from treadle.generate.likelihood import Continuation, likelihoods
from treadle.generate.rows import Prefix
from treadle.models.decoder.config import DecoderSettings
from treadle.models.decoder.model import Decoder
from treadle.models.moe.config import MoeModelSettings
from treadle.models.moe.model import Moe
from treadle.models.placing import place
from treadle.settings.sampling import Sampling

from support import TESTS, writer
from support.chat import write_foreign

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.3}
HEADS = SMALL | {"num_attention_heads": 4, "num_key_value_heads": 2}
FOREIGN = {
    "gemma2": HEADS | {"intermediate_size": 48, "head_dim": 8, "sliding_window": 8},
    "bloom": SMALL | {"n_head": 4},
    "mamba": SMALL | {"state_size": 4},
    "openai-gpt": {"n_embd": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.3},  # it has no cache
}
FAMILIES = ("learned", "windowed", "moe", "looped", "lora", "writer", "qwen3_5", *FOREIGN)
GOLDEN = TESTS / "golden" / "post" / "tiny"


def placed(model):
    place(model, {}, torch.device("cpu"))
    return model.eval()


def native(**changes):
    return placed(Decoder(DecoderSettings(**HEADS, vocab_size=50, init="normal", **{"context_length": 64} | changes)))


def generator_of(family, folder):
    greedy = Sampling(temperature=0)
    if family == "learned":
        return Generator(native(context_length=30), greedy)  # some of the texts outgrow it
    if family == "windowed":
        return Generator(native(positions="rotary", sliding_window=4, full_attention_layers=(1,)), greedy)
    if family == "moe":
        shape = {"vocab_size": 50, "head_dim": 8, "num_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5}
        return Generator(placed(Moe(MoeModelSettings(**HEADS, **shape, pko=True))), greedy)
    if family == "looped":
        return Generator(treadle.load(TESTS / "golden/looped/tiny/model").model, replace(greedy, loops=2))
    if family == "lora":
        return Generator(treadle.load(TESTS / "stored/0.1/models/lora").model, greedy)
    if family == "writer":
        model = treadle.load(TESTS / "stored/0.1/models/writer").model
        _, _, cache = model.read_context(Batch.of_documents([[5, 6, 7]]))
        return Generator(model.writer, greedy, prefix=Prefix([5, 6, 7], cache))
    if family == "qwen3_5":
        return Generator(treadle.load(writer.saved(writer.tiny(family), folder)).model, greedy)
    return Generator(treadle.load(write_foreign(folder, family, **FOREIGN[family])).model, greedy)


def requests():
    """Of unequal lengths and limits. Some begin alike, one is another's beginning, and two are equal."""
    draw = random.Random(0)
    opening = draw.choices(range(3, 28), k=18)
    prompts = [draw.choices(range(3, 28), k=length) for length in (1, 9, 2)]
    prompts += [opening + draw.choices(range(3, 28), k=length) for length in (7, 0, 3)]
    prompts += [prompts[3], prompts[1]]
    return [Request(prompt, (number,), max_tokens=2 + 5 * number % 7) for number, prompt in enumerate(prompts)]


def drawn(generator, asked, **changes):
    changed = replace(generator, sampling=replace(generator.sampling, **changes))
    return list(changed.complete(asked))


def ids(completions):
    return [completion.ids for completion in completions]


def tokens_run(model):
    counts = []
    model.register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].real.sum(1).tolist()))
    return counts


@pytest.mark.parametrize("family", FAMILIES)
def test_fault_52_greedy_ids_are_equal_alone_batched_and_without_the_cache(family, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(TESTS / "stored/0.1")
    generator = generator_of(family, tmp_path)
    expected = drawn(generator, requests(), cache=False, batch_size=1)
    alone = [drawn(generator, [request])[0] for request in requests()]
    for got in (alone, drawn(generator, requests()), drawn(generator, requests(), batch_size=3)):
        assert ids(got) == ids(expected)
        for completion, wanted in zip(got, expected, strict=True):
            assert completion.logprobs == pytest.approx(wanted.logprobs, abs=1e-4)
    assert ("one sequence at a time" in capsys.readouterr().err) == (family == "openai-gpt")

    if generator.prefix is None:
        texts = [Continuation([*one.request.prompt, *one.ids][:30], len(one.request.prompt)) for one in expected]
        scores = likelihoods(generator.model, texts, loops=generator.sampling.loops)
        for score, wanted in zip(scores, expected, strict=True):
            assert score.greedy and score.logprobs == pytest.approx(wanted.logprobs[: len(score.logprobs)], abs=1e-4)


def test_greedy_ids_are_the_golden_ones():
    loaded = treadle.load(GOLDEN / "policy")
    expected = json.loads((GOLDEN / "expected.json").read_text())["greedy"]
    chats = [json.loads(line)["prompt"] for line in (GOLDEN / "chats.jsonl").read_text().splitlines()]
    asked = [Request(loaded.prompter.make_template({}).ids(messages, prompt=True)) for messages in chats]
    completions = list(loaded.generator(temperature=0, max_tokens=expected["max_tokens"]).complete(asked))
    assert ids(completions) == expected["ids"]
    assert [completion.finished for completion in completions] == [reply[-1] == 3 for reply in expected["ids"]]


def test_a_sequence_has_its_own_random_stream():
    generator = Generator(native(), Sampling(temperature=2.0))
    together = ids(drawn(generator, requests()))
    assert ids(drawn(generator, requests()[::-1], batch_size=3))[::-1] == together
    samples = ids(drawn(generator, [Request([4, 5], (sample,), max_tokens=8) for sample in range(4)]))
    assert len(set(map(tuple, samples))) == 4


@pytest.mark.parametrize("family", ["windowed", "mamba"])
def test_a_shared_prefix_runs_once(family, tmp_path):
    generator = generator_of(family, tmp_path)
    counts = tokens_run(generator.model)
    system = list(range(3, 23))
    prompts = [[*system, first, 30, 31, 32] for first in (25, 26, 27) for _ in range(4)]
    drawn(generator, [Request(prompt) for prompt in prompts], max_tokens=1)
    assert sum(map(sum, counts[1:])) == len(system) + 3 * 3 + len(prompts)  # each sample runs the last token itself


def test_a_long_prompt_runs_in_parts():
    generator = Generator(native(context_length=2000, positions="rotary"), Sampling(temperature=0, max_tokens=2))
    asked = [Request(random.Random(0).choices(range(50), k=1200))]
    expected = ids(drawn(generator, asked, cache=False))
    counts = tokens_run(generator.model)
    assert ids(drawn(generator, asked)) == expected
    assert counts[1:] == [[512], [512], [175], [1], [1]]


def test_a_sequence_that_ends_gives_its_place_to_the_next_and_requests_are_read_as_needed():
    generator = Generator(native(), Sampling(batch_size=2))
    counts = tokens_run(generator.model)
    drawn(generator, [Request([3], max_tokens=limit) for limit in (6, 2, 2, 2)])
    assert counts[1:] == [[1, 1]] * 6
    asked = (Request([3], max_tokens=2) for _ in range(100))
    next(generator.complete(asked))
    assert len(list(asked)) == 97


def test_the_batch_is_sized_from_memory_and_a_long_prompt_shrinks_it_only_while_it_runs():
    model = native()
    counts = tokens_run(model)
    slot_bytes = 2 * 2 * 2 * 8 * 4  # keys and values, layers, key heads, head size, fp32
    generator = Generator(model, Sampling(max_tokens=2), memory=2 * 60 * slot_bytes)
    drawn(generator, [Request([3] * 50), *[Request([4])] * 20])
    assert [len(rows) for rows in counts[1:]] == [1, 1, 1, 11, 11, 9, 9]
