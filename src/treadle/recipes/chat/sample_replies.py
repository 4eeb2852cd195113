"""--sample-replies: at the end of a run, sample a few replies to see whether the model has learned to stop."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from treadle.data.chat.conversations import ChatExamples
from treadle.inference.decoder import LoadedDecoder

SHORTEST_LIMIT = 64
"""A sampled reply may always have this many tokens."""


def reply_sampler(examples: ChatExamples, count: int, seed: int) -> Callable[[Any], dict[str, Any]]:
    """For `Job.epilogue`. It samples the first reply of evenly spaced examples, up to twice the longest real one."""
    chosen = examples.documents[np.unique(np.linspace(0, len(examples) - 1, count).astype(int))]
    prompts = []
    max_tokens = SHORTEST_LIMIT
    for start, length in zip(chosen.starts.tolist(), chosen.lengths.tolist(), strict=True):
        trained = np.append(chosen.trained[start : start + length], False)  # so that every reply ends
        reply_start = int(trained.argmax())
        reply_length = int(trained[reply_start:].argmin())
        prompts.append(chosen.ids[start : start + reply_start].tolist())
        max_tokens = max(max_tokens, 2 * reply_length)
    return partial(_sample, prompts, max_tokens, seed)


def _sample(prompts: Sequence[list[int]], max_tokens: int, seed: int, loaded: LoadedDecoder) -> dict[str, Any]:
    replies = []
    for number, prompt in enumerate(prompts):
        replies.append(list(loaded.generate_ids(prompt, max_tokens=max_tokens, seed=seed + number)))
    stopped = len([reply for reply in replies if reply[-1] in loaded.stop_ids()])
    share = stopped / len(replies)
    return {
        "lines": [f"{stopped} of {len(replies)} sampled replies ({share:.0%}) stop within {max_tokens} tokens."],
        "samples": ["".join(loaded.as_text(reply)) for reply in replies],
        "stop_share": share,
    }
