"""The model folder of a run, opened by treadle and by transformers, against the model that was trained."""

import importlib.util
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from treadle.batch import Batch
from treadle.checks.lines import CheckResult, measured, skipped, worst_slot
from treadle.checks.subject import CheckedJob, longest_document, quiet
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.job import Job
from treadle.models.base import Model
from treadle.models.folder import LoadOptions, write_model
from treadle.models.placing import place
from treadle.models.registry import BY_FILE, open_model
from treadle.storage.files import read_json

LONGEST = 512
AUTO_CLASSES = {
    "decoder": "AutoModelForCausalLM",
    "encoder": "AutoModelForMaskedLM",
    "classifier": "AutoModelForSequenceClassification",
}
AWKWARD_TEXT = " Zoë's  1234\n\n日本語 e\u0301"


def lines(subject: CheckedJob, job: Job, folder: Path) -> Iterator[CheckResult]:
    if not any((folder / name).exists() for name in ("config.json", *BY_FILE)):
        yield from (skipped(name, "this model writes no configuration") for name in ("reload", "export", "tokenizer"))
        return
    trusted = subject.settings.trust_remote_code
    document = replace(longest_document(subject.batches()[0], LONGEST), loops=None, window=None)
    with quiet():
        live, stored = _logits(job.model, document), open_model(folder, LoadOptions(trust_remote_code=trusted))
        merged, weights = stored.model.merged(stored.weights)
        if merged is not stored.model:
            write_model(folder := folder.with_name("merged"), replace(stored, model=merged, weights=weights))
    place(stored.model, stored.weights, subject.device)
    what = "logits of model/ opened by treadle, and of the live model"
    yield measured("reload", worst_slot(_logits(stored.model.float(), document), live), what)
    del stored, merged
    if reason := _why_not(folder, trusted):
        yield from (skipped(name, reason) for name in ("export", "tokenizer"))
        return
    import transformers

    with quiet():
        opener = getattr(transformers, AUTO_CLASSES[job.model.task])
        theirs = opener.from_pretrained(folder, dtype=torch.float32, trust_remote_code=trusted).to(subject.device)
    with torch.no_grad():
        logits = theirs(**_inputs(job.model, document)).logits.reshape(-1, live.shape[-1])
    what = "logits of the export opened by transformers, and of the live model"
    yield measured("export", worst_slot(logits, live), what)
    yield _tokenizer(job.tokenizer, transformers, folder, document)


def _why_not(folder: Path, trusted: bool) -> str | None:
    config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    if "architectures" in config:
        if importlib.util.find_spec("transformers") is None:
            return "it needs transformers: pip install transformers"
        from transformers import CONFIG_MAPPING

        if config["model_type"] in CONFIG_MAPPING or (trusted and "auto_map" in config):
            return None
    return "transformers does not have this architecture"


@torch.no_grad()
def _logits(model: Model, document: Batch) -> Tensor:
    hidden = model.eval()(document).hidden[0]
    return model.head().logits(hidden[:1] if model.task == "classifier" else hidden)


def _inputs(model: Model, document: Batch) -> dict[str, Tensor]:
    inputs = {"input_ids": document.tokens}
    if (separator := getattr(model, "separator", None)) is not None:  # the second text of a pair is of another type
        ends = (document.tokens == separator).long()
        inputs["token_type_ids"] = (ends.cumsum(1) - ends).clamp(max=1)
    return inputs


def _tokenizer(ours: Tokenizer | None, transformers: Any, folder: Path, document: Batch) -> CheckResult:
    if ours is None:
        return skipped("tokenizer", "the data is ids")
    with quiet():
        theirs = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    text = ours.decode(document.tokens[0].tolist()) + AWKWARD_TEXT
    same = [
        theirs(text, add_special_tokens=False, verbose=False).input_ids == ours.encode(text),
        ours.eos_id in (None, theirs.eos_token_id),
        not isinstance(template := ours.config.get("chat_template"), str) or theirs.chat_template == template,
    ]
    return measured("tokenizer", float(same.count(False)), "ids, end token and template under AutoTokenizer", 0.0)
