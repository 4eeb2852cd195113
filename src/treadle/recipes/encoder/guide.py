"""The help of `encoder` and `classifier`."""

from treadle.recipes.encoder.classifier.settings import ClassifierSettings
from treadle.recipes.encoder.settings import DocumentSettings, EncoderSettings
from treadle.recipes.shared.guide import Guide, capped_steps


def _tokenizer(settings: DocumentSettings) -> str:
    if settings.default_tokenizer == "modernbert":
        return "that of --init, or else ModernBERT's"
    return "that of --init, or else one trained on the data"


def _encoder_defaults(settings: EncoderSettings) -> dict[str, str]:
    return {
        "steps": "those of 4 million tokens, but at most 24 epochs",
        **capped_steps(settings),
        "optim.lr": "0.003" if settings.lr_defaults == "large-model" else "0.008",
        "tokenizer": _tokenizer(settings),
    }


def _classifier_defaults(settings: ClassifierSettings) -> dict[str, str]:
    from_scratch = "3e-4" if settings.lr_defaults == "fixed" else "0.007 at hidden size 128"
    defaults = {
        **capped_steps(settings),
        "init": "none, so a new encoder is trained from scratch",
        "optim.name": "adamw for a Hugging Face encoder or any decoder, else muon",
        "optim.lr": f"by the model: 4e-5 for BERT-base, 5e-4 with LoRA, and from scratch {from_scratch}",
        "tokenizer": _tokenizer(settings),
    }
    if settings.steps is None:
        defaults["epochs"] = "3 for a Hugging Face model on 10,000 examples, and more on fewer"
    if settings.seq_len is None:
        defaults["seq_len"] = "the longest text, rounded up to a multiple of 256"
    if settings.batch_rows is None:
        defaults["batch_rows"] = "enough for about 32 examples, or 64 in treadle's own encoder; half on small data"
    return defaults


ENCODER_GUIDE = Guide(
    title="Pretrain a BERT-style encoder by masked language modelling.",
    details="The default is for GPUs. Fine-tune the result with `treadle train classifier --init RUN`.",
    example={"data": "corpus/"},
    flags=(
        *("data", "steps", "epochs", "optim.lr", "optim.name", "batch_rows", "seq_len"),
        *("model.hidden_size", "model.num_hidden_layers", "tokenizer", "recompute"),
    ),
    defaults=_encoder_defaults,
    presets={"encoder-laptop": "a small model that trains in minutes on a CPU"},
)
CLASSIFIER_GUIDE = Guide(
    title="Fine-tune an encoder or a decoder to classify texts.",
    details="Each record has a text, or a pair of texts, and a label.",
    example={"init": "sentence-transformers/all-MiniLM-L6-v2", "data": "labels.csv"},
    flags=("init", "data", "columns", "optim.lr", "epochs", "batch_rows", "seq_len", "class_weights", "adapter.rank"),
    defaults=_classifier_defaults,
    presets={"classifier-mnli": "tuned for a full-size treadle encoder on the three classes of MNLI"},
)
