"""`dense`: next-token pretraining of a decoder on one long stream of tokens."""

from dataclasses import replace

from treadle.data.tokens.choose import learned_for_size
from treadle.job import Job
from treadle.models.decoder.model import Decoder
from treadle.recipes.common import open_init
from treadle.recipes.pretrain.corpus import load_corpus, text_job
from treadle.recipes.pretrain.settings import GPT2_TOKENIZER, DenseSettings

GPT2_VOCABULARY = 50257


def build(settings: DenseSettings) -> Job:
    start = open_init(settings)
    vocab_size = start.model.vocab_size if start else settings.model.vocab_size

    def own_tokenizer(size: int) -> str:
        if vocab_size is None or vocab_size >= GPT2_VOCABULARY:
            return GPT2_TOKENIZER
        return "bytes" if vocab_size <= 384 else learned_for_size(size) if start else f"bpe:{vocab_size}"

    corpus = load_corpus(settings, start, own_tokenizer, vocab_size)
    if start is None:
        context_length = settings.model.context_length or settings.seq_len
        shape = replace(
            settings.model, vocab_size=corpus.vocab_size(settings, vocab_size), context_length=context_length
        )
        return text_job(replace(settings, model=shape), corpus, Decoder(shape), None, {})
    if "seq_len" not in settings.given and start.model.context_length is not None:
        settings = replace(settings, seq_len=min(settings.seq_len or 1, start.model.context_length))
    return text_job(settings, corpus, start.model, start, {})
