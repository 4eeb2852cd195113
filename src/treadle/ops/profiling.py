"""Named ranges for the profiler that cost nothing while it is off."""

from contextlib import AbstractContextManager, nullcontext

import torch


def profile_range(name: str) -> AbstractContextManager:
    # PyTorch has no public way to ask whether the profiler is on.
    if torch.compiler.is_compiling() or not torch.autograd._profiler_enabled():
        return nullcontext()
    return torch.profiler.record_function(name)
