"""`dense`: next-token pretraining of a decoder on one long stream of tokens."""

from dataclasses import replace

from treadle.data.tokens.choose import GPT2_TOKENIZER, learned_for_size
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.errors import InputError, notice
from treadle.job import Job
from treadle.models.decoder.model import Decoder
from treadle.recipes.pretrain.corpus import LARGEST_BYTE_VOCABULARY, VOCABULARY_MULTIPLE, Corpus, load_corpus, text_job
from treadle.recipes.pretrain.settings import DenseSettings
from treadle.recipes.shared.init_model import open_init
from treadle.recipes.shared.job import round_up
from treadle.recipes.shared.loop_counts import with_loop_counts
from treadle.recipes.shared.rates import USUAL_RATES, Rates
from treadle.recipes.shared.tuning import rates_like, tuning_rate
from treadle.settings.run import shaped

GPT2_VOCABULARY = 50257
SAMPLED_IDS = 2**14


def build(settings: DenseSettings) -> Job:
    settings.check_loops()
    own_loops = {}
    if len(set(settings.loops)) == 1:  # a single count becomes the model's own
        own_loops["n_recurrent_loops"] = settings.loops[0]
    init = open_init(settings, settings.keep_dropout, own_loops)
    if init is None or not init.model.looped:
        settings.refuse_loops()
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
        corpus = _with_standard_tokenizer(corpus, vocab_size)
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
    if not init.weights:
        corpus = _with_standard_tokenizer(corpus, vocab_size)
    job = text_job(settings, corpus, init.model, init, rates)
    return with_loop_counts(job, settings) if init.model.looped else job


def _with_standard_tokenizer(corpus: Corpus, vocab_size: int | None) -> Corpus:
    """Flat token files that name no tokenizer get GPT-2's, if their highest id is its end-of-text token."""
    if corpus.tokenizer is not None or not corpus.spans:
        return corpus
    are_flat = all(span.tokens.ends is None for span in corpus.spans)
    if not are_flat or vocab_size not in (None, GPT2_VOCABULARY, round_up(GPT2_VOCABULARY, VOCABULARY_MULTIPLE)):
        return corpus
    largest_id = max(span.tokens.largest[0] for span in corpus.spans)
    first = corpus.spans[0].tokens
    if first.unscanned is not None:  # too few ids in a bucket have been seen to be sure of meeting a document's end
        largest_id = max(largest_id, first.ids[:SAMPLED_IDS].max())
    if largest_id != GPT2_VOCABULARY - 1:
        return corpus
    try:
        tokenizer = Tokenizer.load(GPT2_TOKENIZER)
    except InputError as error:  # training needs none, so a machine without a network goes on
        notice(f"{error} The model gets no tokenizer. To use it later, add --tokenizer {GPT2_TOKENIZER}.")
        return corpus
    notice("The data names no tokenizer, and its ids are GPT-2's, so the model gets that one.")
    return replace(corpus, tokenizer=tokenizer, tokenizer_is_assumed=True)
