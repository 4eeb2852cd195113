"""Any treadle decoder as a model of lm-evaluation-harness. It needs the `harness` extra."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from treadle.errors import InputError, SettingsError, notice
from treadle.generate.generator import Request
from treadle.generate.likelihood import Continuation, Likelihood
from treadle.inference.base import LoadedModel
from treadle.inference.decoder import LONGEST_DEFAULT_ROW, LoadedDecoder
from treadle.inference.progress import with_progress

MAX_NEW_TOKENS = 256
"""The harness's default."""
_LENGTH_NAMES = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")


class HarnessModel(TemplateLM):
    """Give it to `lm_eval.simple_evaluate` as `model`. It tokenizes and truncates as the harness's own models do."""

    def __init__(self, loaded: LoadedModel, *, loops: int | None = None, max_length: int | None = None) -> None:
        super().__init__()
        if not isinstance(loaded, LoadedDecoder):
            raise InputError(f"The harness runs decoders, and this is a {loaded.model.task}. Use `treadle eval`.")
        self.loaded = loaded
        self.loops = loops
        self.max_length = max_length or loaded.model.context_length or LONGEST_DEFAULT_ROW
        self.max_length = min(self.max_length, loaded.model.context_length or self.max_length)
        self.words = loaded.prompter.text_tokenizer()
        # The harness hands over a conversation as text, in which the template's special tokens are spelled out.
        self.backend = type(self.words.backend).from_str(self.words.backend.to_str())
        self.backend.encode_special_tokens = False

    @property
    def eot_token_id(self) -> int:
        return self.words.eos_id or 0

    @property
    def prefix_token_id(self) -> int:
        bos_id = self.words.special_id("bos")
        return self.eot_token_id if bos_id is None else bos_id

    @property
    def tokenizer_name(self) -> str:
        return self.words.fingerprint

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self.loaded.prompter.template.sources["default"] if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        ids = self.loaded.prompter.template.ids(chat_history, prompt=add_generation_prompt)
        text = self.backend.decode(ids, skip_special_tokens=False)
        if add_generation_prompt:
            return text
        start_of_reply = chat_history[-1]["content"].strip()  # the model is to go on with it, so its end is left out
        return text[: text.rindex(start_of_reply) + len(start_of_reply)]

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        ids = self.backend.encode(string, add_special_tokens=False).ids
        start_ids = self.words.start_ids
        if add_special_tokens is False or ids[: len(start_ids)] == start_ids:
            return ids
        return start_ids + ids

    def _loglikelihood_tokens(self, requests: Sequence[Any], disable_tqdm: bool = False, **_: Any) -> list[Any]:
        scores = self._likelihoods([(context, continuation) for _, context, continuation in requests])
        return [(sum(score.logprobs), score.greedy) for score in scores]

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        texts = []
        for request in requests:
            ids = self.tok_encode(request.args[0])
            windows = get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, context_len=1)
            texts.append([make_disjoint_window(window) for window in windows])
        scores = iter(self._likelihoods([window for windows in texts for window in windows]))
        totals = []
        for windows in texts:
            by_window = [sum(next(scores).logprobs) for _ in windows]
            totals.append(sum(by_window))
        return totals

    def _likelihoods(self, pairs: Sequence[tuple[list[int], list[int]]]) -> list[Likelihood]:
        continuations = []
        for context, continuation in pairs:
            if not 0 < len(continuation) <= self.max_length:
                raise InputError(
                    f"A task asks for the likelihood of {len(continuation):,} tokens, and the model takes from 1 to "
                    f"{self.max_length:,}. Choose another task."
                )
            ids = (context + continuation)[-self.max_length - 1 :]
            continuations.append(Continuation(ids, len(ids) - len(continuation)))
        self._report_cut(sum(len(context) + len(more) > self.max_length + 1 for context, more in pairs))
        return list(with_progress(self.loaded.likelihoods(continuations, self.loops), "requests", len(pairs)))

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        alike = defaultdict(list)  # the numbers of the requests that are drawn in the same way
        for number, request in enumerate(requests):
            alike[repr(request.args[1])].append(number)
        texts = [""] * len(requests)
        for numbers in alike.values():
            generator = self.loaded.generator(loops=self.loops, **_sampling(requests[numbers[0]].args[1]))
            # As much room as the task asks for, unless that would leave the prompt less than half of the context.
            room = max(self.max_length - generator.sampling.max_tokens, self.max_length // 2)
            prompts = [self.tok_encode(requests[number].args[0]) or [self.prefix_token_id] for number in numbers]
            self._report_cut(sum(len(prompt) > room for prompt in prompts))
            asked = [Request(prompt[-room:], key=(number,)) for number, prompt in zip(numbers, prompts, strict=True)]
            generator = replace(generator, stop_ids={*generator.stop_ids, self.eot_token_id})
            completions = with_progress(generator.complete(asked), "requests", len(asked))
            for number, completion in zip(numbers, completions, strict=True):
                texts[number] = completion.text
        return texts

    def _report_cut(self, count: int) -> None:
        if count:
            notice(f"{count:,} requests do not fit in {self.max_length:,} tokens, so their beginnings are cut off.")


def _sampling(arguments: dict[str, Any]) -> dict[str, Any]:
    """A task's generation arguments, under treadle's names."""
    left = dict(arguments)
    until = left.pop("until", None) or []
    stop = [until] if isinstance(until, str) else [text for text in until if text]
    lengths = [left.pop(name) for name in _LENGTH_NAMES if name in left]
    do_sample = left.pop("do_sample", None)
    temperature = left.pop("temperature", 1.0 if do_sample else 0.0)
    sampling = {"stop": stop, "max_tokens": lengths[0] if lengths else MAX_NEW_TOKENS}
    sampling["temperature"] = 0.0 if do_sample is False else temperature
    for name in ("top_p", "top_k", "min_p", "seed"):
        value = left.pop(name, None)
        if value is not None and value > 0:
            sampling[name] = value
    if left:
        raise SettingsError(f"A task asks to generate with {', '.join(left)}, which treadle lacks. Change the task.")
    return sampling
