"""`dense`: next-token pretraining of a decoder on one long stream of tokens."""

from dataclasses import replace

from treadle.data.tokens.choose import GPT2_TOKENIZER, learned_for_size
from treadle.errors import notice
from treadle.job import Job
from treadle.models.decoder.model import Decoder
from treadle.recipes.common import USUAL_RATES, Rates, open_init
from treadle.recipes.pretrain.corpus import LARGEST_BYTE_VOCABULARY, load_corpus, text_job
from treadle.recipes.pretrain.settings import DenseSettings
from treadle.recipes.tuning import rates_like, tuning_rate
from treadle.settings.run import shaped

GPT2_VOCABULARY = 50257


def build(settings: DenseSettings) -> Job:
    init = open_init(settings, settings.keep_dropout)
    if init is not None and init.path is not None and init.path.is_file() and settings.from_ is None:
        notice(f"--init takes only the weights of {settings.init}. --from also takes its step and AdamW's state.")
    vocab_size = init.model.vocab_size if init else settings.model.vocab_size

    def tokenizer_for_size(size: int) -> str:
        if vocab_size is None or vocab_size >= GPT2_VOCABULARY:
            return GPT2_TOKENIZER
        if vocab_size <= LARGEST_BYTE_VOCABULARY:
            return "bytes"
        if init is not None:
            return learned_for_size(size)
        return f"bpe:{vocab_size}"

    corpus = load_corpus(settings, init, tokenizer_for_size, vocab_size)
    if init is None:
        config = replace(
            settings.model,
            vocab_size=corpus.vocab_size(settings, vocab_size),
            context_length=settings.model.context_length or settings.seq_len,
        )
        return text_job(replace(settings, model=config), corpus, Decoder(config), None, rates={})
    if "seq_len" not in settings.given and init.model.context_length is not None:
        settings = replace(settings, seq_len=min(shaped(settings).seq_len, init.model.context_length))
    rates: Rates = {}
    if init.weights and init.model.causal:
        rates = rates_like(min(USUAL_RATES["adamw"]["lr"], tuning_rate(init.model)))
    return text_job(settings, corpus, init.model, init, rates)
