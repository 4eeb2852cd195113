"""A run's first lines, which say what it trains and how, and its last, which give the next commands."""

import torch

from treadle import collectives
from treadle.job import Job
from treadle.models.gguf.tensors import is_native, obstacles
from treadle.models.lora import Adapted
from treadle.models.parameters import dense_shapes
from treadle.ops import device as devices


def first_lines(job: Job, device: torch.device, step: int) -> str:
    """The optimizer has its parameters by now."""
    rows = job.stream.size(min(step, job.steps - 1))
    precision = devices.precision_of(devices.compute_dtype(device, job.settings.precision))
    place = f"{collectives.ranks()} x {devices.describe(device)}"
    size = f"{rows:,} x {job.seq_len:,} = {rows * job.seq_len:,} tokens each"
    if job.prepare is not None:  # its rows are pairs or prompts, of no fixed length
        size = f"{rows:,} records each"
    return f"{_what_is_trained(job)}, in {precision} on {place}.\n{job.steps:,} steps of {size}. {_rates(job)}."


def _what_is_trained(job: Job) -> str:
    model = job.model
    shapes = dense_shapes(model)
    total = model.parameter_count()
    trained = sum(shapes[name].numel() for name, parameter in model.named_parameters() if parameter.requires_grad)
    if trained == total:
        return f"Full training of all {total:,} parameters"
    share = f"{trained:,} trainable parameters of {total:,} ({trained / total:.2%})"
    if not isinstance(model, Adapted):
        return f"Training a part of the model: {share}"
    if model.quantized_layers:
        return f"LoRA of rank {model.adapter.rank} on a base in 4 bits (nf4): {share}"
    return f"LoRA of rank {model.adapter.rank}: {share}"


def _rates(job: Job) -> str:
    """Of the parameters that are trained, and not the setting: under LoRA no parameter may take --optim.lr itself."""
    roles_by_rate: dict[str, list[str]] = {}
    for role, group in job.optimizer.groups.items():
        rule = type(job.optimizer.rule(role)).__name__
        roles_by_rate.setdefault(f"{group.lr:.3g} with {rule}", []).append(role.value)
    if len(roles_by_rate) == 1:
        return f"Peak learning rate {next(iter(roles_by_rate))}"
    return "Peak learning rates: " + ", ".join(f"{rate} ({', '.join(roles)})" for rate, roles in roles_by_rate.items())


def uses_of(job: Job) -> list[str]:
    """What can be done with the run's model, as keys of `console.NEXT_COMMANDS`."""
    model = job.model
    uses = []
    if model.task == "encoder":
        uses.append("classifier")
    elif model.task != "decoder" or job.tokenizer is None:
        uses.append("score")
    elif "template_kwargs" in job.inference_defaults:  # it was trained on conversations
        uses.append("chat")
    else:
        uses.append("sample")
    uses += ["eval", "export"]
    if is_native(model) and job.tokenizer is not None and not any(obstacles(model.config)):
        uses.append("gguf")
    return uses
