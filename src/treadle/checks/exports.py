"""The model folder of a run, opened by treadle and by transformers, against the model that was trained."""

import importlib.util
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from treadle.batch import Batch
from treadle.checks.checked_job import CheckedJob, quiet
from treadle.checks.documents import longest_document
from treadle.checks.results import CheckResult, measured, skipped, worst_distance
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.job import Job
from treadle.models.base import Model
from treadle.models.changed import needs_its_program
from treadle.models.folder import LoadOptions, write_model
from treadle.models.placing import place
from treadle.models.quantizing import quantize
from treadle.models.registry import BY_FILE, open_model
from treadle.models.reward import has_score_head
from treadle.run.record import MODEL
from treadle.settings.recipe_file import recipe_file_of
from treadle.storage.files import read_json

MOST_TOKENS = 512
AUTO_CLASSES = {
    "decoder": "AutoModelForCausalLM",
    "encoder": "AutoModelForMaskedLM",
    "classifier": "AutoModelForSequenceClassification",
    "reward": "AutoModelForSequenceClassification",
}
AWKWARD_TEXT = " Zoë's  1234\n\n日本語 e\u0301"


def check_exports(checked: CheckedJob, job: Job, folder: Path) -> Iterator[CheckResult]:
    """`job` has been trained, and `folder` is its run's model/."""
    if not any((folder / name).exists() for name in ("config.json", *BY_FILE)):
        for name in ("reload", "export", "tokenizer"):
            yield skipped(name, "this model writes no configuration")
        return
    if needs_its_program(job.model):
        for name in ("reload", "export", "tokenizer"):
            yield skipped(name, "only your program can build this model")
        return
    trusted = checked.settings.trust_remote_code or recipe_file_of(checked.settings) is not None
    document = longest_document(checked.batches()[0], MOST_TOKENS)
    document = replace(document, loops=None, window=None)  # a model folder runs at its own defaults
    with quiet():
        live_logits = _logits(job.model, document)
        files = open_model(folder, LoadOptions(trust_remote_code=trusted))
        merged, merged_weights = files.model.merged(files.weights)
        if merged is not files.model:  # transformers gets the adapter folded in, as from `treadle export`
            folder = folder.with_name("merged")
            write_model(folder, replace(files, model=merged, weights=merged_weights))
    quantize(files.model, None)
    place(files.model, files.weights, checked.device)
    difference = worst_distance(_logits(files.model.float(), document), live_logits)
    yield measured("reload", difference, "logits of model/ opened by treadle, and of the live model")
    if job.model.quantized_layers:  # the adapter is merged into the unquantized base, so that is what must agree
        with quiet():
            files = open_model(folder.with_name(MODEL), LoadOptions(trust_remote_code=trusted))
        place(files.model, files.weights, checked.device)
        live_logits = _logits(files.model.float(), document)
    del files, merged  # makes room for transformers' copy

    reason = _why_transformers_cannot_open(folder, checked.settings.trust_remote_code)
    if reason:
        yield skipped("export", reason)
        yield skipped("tokenizer", reason)
        return
    logits = _logits_in_transformers(checked, job.model, folder, document).reshape(-1, live_logits.shape[-1])
    what = "logits of the export opened by transformers, and of the live model"
    yield measured("export", worst_distance(logits, live_logits), what)
    yield _check_tokenizer(job.tokenizer, folder, document)


def _why_transformers_cannot_open(folder: Path, trusted: bool) -> str | None:
    config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    if "architectures" in config:
        if importlib.util.find_spec("transformers") is None:
            return "it needs transformers: pip install transformers"
        from transformers import CONFIG_MAPPING

        if config["model_type"] in CONFIG_MAPPING or (trusted and "auto_map" in config):
            return None
        if "auto_map" in config:
            return "transformers would run the folder's modelling file: add --trust-remote-code"
    return "transformers does not have this architecture"


@torch.no_grad()
def _logits(model: Model, document: Batch) -> Tensor:
    hidden = model.eval()(document).hidden[0]
    if model.task == "classifier" and not model.causal:  # it reads the first token alone
        hidden = hidden[:1]
    if has_score_head(model):
        hidden = hidden[-1:]
    return model.head().logits(hidden)


def _logits_in_transformers(checked: CheckedJob, model: Model, folder: Path, document: Batch) -> Tensor:
    import transformers

    inputs = {"input_ids": document.tokens}
    separator = getattr(model, "separator", None)
    if separator is not None:  # the second text of a pair is of another type
        is_separator = (document.tokens == separator).long()
        separators_before = is_separator.cumsum(1) - is_separator
        inputs["token_type_ids"] = separators_before.clamp(max=1)
    trusted = checked.settings.trust_remote_code
    with quiet():
        auto_class = getattr(transformers, AUTO_CLASSES[model.task])
        theirs = auto_class.from_pretrained(folder, dtype=torch.float32, trust_remote_code=trusted).to(checked.device)
    with torch.no_grad():
        return theirs(**inputs).logits


def _check_tokenizer(ours: Tokenizer | None, folder: Path, document: Batch) -> CheckResult:
    """The difference is how many of the three disagree."""
    if ours is None:
        return skipped("tokenizer", "the data is ids")
    from transformers import AutoTokenizer

    with quiet():
        theirs = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    text = ours.decode(document.tokens[0].tolist()) + AWKWARD_TEXT
    template = ours.config.get("chat_template")
    same_ids = theirs(text, add_special_tokens=False, verbose=False).input_ids == ours.encode(text)
    same_end_token = ours.eos_id in (None, theirs.eos_token_id)
    same_template = not isinstance(template, str) or theirs.chat_template == template
    disagreements = [same_ids, same_end_token, same_template].count(False)
    return measured("tokenizer", float(disagreements), "ids, end token and template under AutoTokenizer", limit=0.0)
