"""One sequence: greedy decoding, sampling, and when it stops."""

from collections import Counter

import numpy as np
import pytest
import tokenizers
import torch

from treadle.batch import Batch
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.errors import InputError, TreadleError
from treadle.generate.drawing import _drop_unlikely, draw
from treadle.generate.generator import Generator, Request
from treadle.models.base import Model, Output
from treadle.models.decoder.config import DecoderSettings
from treadle.models.decoder.model import Decoder
from treadle.models.placing import place
from treadle.ops.loss import Head
from treadle.settings.sampling import Sampling

PROMPT = [3, 14, 15, 9, 26]
PROBS = [0.15, 0.5, 0.05, 0.3]
ARCHITECTURES = {
    "learned": {},
    "rotary": {"positions": "rotary", "num_key_value_heads": 2},
    "windowed": {"positions": "rotary", "sliding_window": 4, "full_attention_layers": (1,)},
}


class Fixed(Model):
    """The next token has the probabilities PROBS, whatever came before."""

    def __init__(self):
        super().__init__()
        self.vocab_size = len(PROBS)
        self.logits = torch.nn.Parameter(torch.tensor(PROBS).log()[:, None])

    def forward(self, batch, cache=None):
        return Output(torch.ones(*batch.tokens.shape, 1))

    def head(self):
        return Head(self.logits)


def decoder(context_length=64, **changes):
    shape = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    # Large weights, so that each token depends on those before it.
    config = DecoderSettings(**shape, context_length=context_length, init="normal", initializer_range=0.5, **changes)
    model = Decoder(config)
    place(model, {}, torch.device("cpu"))
    return model.eval()


def drawn(model, stop_ids=(), tokenizer=None, **sampling):
    [completion] = Generator(model, Sampling(**sampling), stop_ids, tokenizer).complete([Request(PROMPT)])
    return completion.ids


def frequencies(tokens):
    counts = Counter(tokens)
    return [counts[token] / len(tokens) for token in range(len(PROBS))]


def greedy_by_hand(model, count):
    """A whole forward pass for each token, over as many last tokens as the context holds."""
    ids = list(PROMPT)
    for _ in range(count):
        hidden = model(Batch.of_documents([ids[-model.context_length :]])).hidden
        ids.append(int(model.head().logits(hidden[0, -1]).argmax()))
    return ids[len(PROMPT) :]


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("context_length", [64, 12, 3])
def test_greedy_takes_the_likeliest_token_within_and_beyond_the_context(context_length, cache):
    model = decoder(context_length)
    expected = greedy_by_hand(model, 20)
    assert len(set(expected)) > 1
    assert drawn(model, max_tokens=20, temperature=0, cache=cache) == expected


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_cache_changes_no_sample(name):
    model = decoder(**ARCHITECTURES[name])
    assert drawn(model, max_tokens=30, cache=True) == drawn(model, max_tokens=30, cache=False)


@pytest.mark.parametrize(("cache", "expected"), [(True, [1, 4, 1, 1, 1, 1]), (False, [5, 6, 7, 8])])
def test_with_the_cache_each_token_runs_once(cache, expected):
    model = decoder()
    lengths = []
    model.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].tokens.shape[1]))
    drawn(model, max_tokens=4, cache=cache)
    assert lengths == expected  # the first token is a trial, which sizes the cache


@pytest.mark.parametrize("temperature", [1.0, 0.5, 2.0])
def test_samples_follow_the_tempered_probabilities(temperature):
    powers = [p ** (1 / temperature) for p in PROBS]
    logits = torch.tensor(PROBS).log().expand(2000, -1)
    tokens, logprobs = draw(logits, Sampling(temperature=temperature), [np.random.default_rng(0)] * 2000)
    assert logprobs == pytest.approx([np.log(powers[token] / sum(powers)) for token in tokens], abs=1e-6)
    assert frequencies(tokens) == pytest.approx([power / sum(powers) for power in powers], abs=0.04)


def test_a_tiny_temperature_is_greedy():
    assert drawn(Fixed(), max_tokens=10, temperature=1e-300) == [1] * 10


@pytest.mark.parametrize(
    ("top_p", "kept"), [(0.0, {1}), (0.49, {1}), (0.51, {1, 3}), (0.79, {1, 3}), (0.81, {0, 1, 3}), (1.0, {0, 1, 2, 3})]
)
def test_top_p_keeps_the_fewest_likeliest_tokens_that_reach_it(top_p, kept):
    assert set(drawn(Fixed(), max_tokens=300, temperature=1, top_p=top_p)) == kept


@pytest.mark.parametrize(
    "limits", [{"top_k": 7}, {"min_p": 0.3}, {"top_p": 0.3}, {"top_p": 0.9}, {"top_k": 40, "top_p": 0.6, "min_p": 0.1}]
)
def test_the_tokens_that_may_be_drawn_are_those_of_transformers(limits):
    from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    logits = torch.randn(3, 1000, generator=torch.Generator().manual_seed(0))
    theirs = logits
    for name, warper in (("top_k", TopKLogitsWarper), ("top_p", TopPLogitsWarper), ("min_p", MinPLogitsWarper)):
        if name in limits:
            theirs = warper(limits[name])(None, theirs)
    weights = (logits - logits.amax(-1, keepdim=True)).exp()
    _drop_unlikely(weights, Sampling(**limits))
    assert torch.equal(weights > 0, theirs.isfinite())


def test_the_seed_alone_decides_a_sample():
    torch.manual_seed(0)
    first = drawn(Fixed(), max_tokens=40, seed=7)
    torch.manual_seed(1)
    assert drawn(Fixed(), max_tokens=40, seed=7) == first
    assert drawn(Fixed(), max_tokens=40, seed=8) != first


def test_it_ends_with_the_first_stop_id_or_at_max_tokens():
    unstopped = drawn(Fixed(), max_tokens=200, temperature=1)
    assert len(unstopped) == 200
    for stop_ids in ({2}, {0, 2}):
        end = min(unstopped.index(stop_id) for stop_id in stop_ids)
        assert drawn(Fixed(), stop_ids, max_tokens=200, temperature=1) == unstopped[: end + 1]
    assert drawn(Fixed(), max_tokens=0) == []


def test_ids_beyond_the_tokenizer_are_never_drawn():
    three = Tokenizer(tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1, "c": 2})), {}, "three")
    assert set(drawn(Fixed(), tokenizer=three, max_tokens=300, temperature=1)) == {0, 1, 2}


def test_logits_that_are_not_finite_give_no_token():
    with pytest.raises(TreadleError, match="not finite"):
        draw(torch.tensor([[0.0, torch.nan]]), Sampling(temperature=0), [])


def test_an_empty_prompt_is_refused():
    with pytest.raises(InputError, match="no tokens"):
        next(Generator(Fixed(), Sampling()).complete([Request([])]))
