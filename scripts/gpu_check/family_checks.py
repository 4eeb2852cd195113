"""Each family's commands on the device, against the slow twins and the CPU. The models are small, with real heads."""

import json
from collections.abc import Callable
from pathlib import Path
from unittest import SkipTest

import torch
import torch._dynamo

from treadle.ops import kernels
from treadle.ops.twins import slow_twins

from support import (
    TESTS,
    attempt,
    chat,
    guide_data,
    job,
    logged,
    relative_error,
    run,
    spawn,
    summary,
    tiny_runs,
    weights,
)
from support.accelerator import first_step

LOSS_LIMIT = 1e-2
"""Relative, between half precision and fp32."""
GRADIENT_LIMIT = 0.1
"""Half precision can also flip a choice of expert."""
SMALLEST_LOSS = 0.5
"""A smaller one is compared on this scale, as that of reinforcement learning is about 0."""
RESUME_LIMIT = 1e-3
FALLBACKS = ("failed its trial", "Compiling the blocks failed", "ran out of memory")
CPU_IN_FP32 = ("--device", "cpu", "--precision", "fp32")


def skip(reason: str) -> dict:
    raise SkipTest(reason)


def within(limit: float, **differences: float) -> dict:
    for name, difference in differences.items():
        assert difference <= limit, f"{name} differs by {difference:.3g}, and the limit is {limit}"
    return differences


def settings_of(family: str, device: str, folder: Path) -> dict:
    """The family's settings file, as a dict. The families cover heads of 64, 96, 128 and 256, and short rows."""
    shrink = 4 if device == "cpu" else 1

    def decoder(head_size: int) -> dict:
        heads = {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": head_size // shrink}
        return heads | {"hidden_size": 128 // shrink, "num_hidden_layers": 2}

    text = {"data": "docs", "tokenizer": "bytes", "isolate_documents": True}
    chats = {"recipe": "chat", "data": "chats.jsonl", "sample_replies": 0}
    encoder = {"hidden_size": 128 // shrink, "num_attention_heads": 2, "intermediate_size": 64, "num_hidden_layers": 4}
    base = folder / "base"
    if family == "dense":
        settings = text | {"recipe": "dense", "seq_len": 100, "model": decoder(64) | {"vocab_size": 512}}
    elif family == "moe":
        experts = {"num_experts": 8, "moe_intermediate_size": 32, "sliding_window": 64}
        settings = text | {"recipe": "moe-laptop", "model": decoder(128) | experts, "recompute": "all"}
    elif family == "looped":
        settings = chats | {"init": TESTS / "golden/looped/tiny/model", "loops": [1, 2]}
    elif family == "lora":
        chat.write_decoder(base, **decoder(96), max_position_embeddings=512)
        settings = chats | {"init": base, "adapter": {"rank": 8}}
    elif family == "transformers":
        chat.write_foreign(base, "gemma3_text", **decoder(256), intermediate_size=128, sliding_window=64)
        settings = chats | {"init": base}
    elif family == "encoder":
        settings = {"recipe": "encoder-laptop", "data": "labels.csv", "model": encoder}
    elif family == "classifier":
        settings = {"recipe": "classifier", "data": "labels.csv", "model": encoder}
    elif family in ("dpo", "reward", "distill", "rl"):
        chat.write_decoder(base, **decoder(64), max_position_embeddings=512)
        settings = post_training_settings(family, folder) | {"init": base}
    else:
        chat.write_decoder(base, **decoder(128), max_position_embeddings=512)
        settings = {"recipe": "writer", "data": "questions.json", "init": base, "kl_base": 0.5, "seq_len": 512}
    common = {"steps": 6, "seq_len": 256, "batch_rows": 4, "eval_every": 3, "eval_rows": 4, "log_every": 1}
    return common | settings | {"data": folder / settings["data"]}


def post_training_settings(recipe: str, folder: Path) -> dict:
    short = {"recipe": recipe, "steps": 4, "eval_every": 2}
    if recipe == "distill":
        teacher = chat.write_decoder(folder / "teacher", seed=1, head_dim=16)
        return short | {"data": "chats.jsonl", "teacher": teacher}
    if recipe == "rl":
        drawing = {"reward": [tiny_runs.JUDGE], "group_size": 4, "max_tokens": 8, "kl_weight": 0.1}
        return short | drawing | {"data": "chats.jsonl"}
    return short | {"data": "pairs.jsonl"}


class Family:
    def __init__(self, name: str, device: str, folder: Path) -> None:
        self.name = name
        self.device = device
        self.folder = guide_data.write(folder)
        self.run_folder = folder / "run"
        self.file = folder / "settings.json"
        self.file.write_text(json.dumps(settings_of(name, device, folder), default=str))
        # Compiled as a long run would be. A writer is not, as its shapes change all the time.
        self.compile = device == "cuda" and kernels.has_triton() and name != "writer"
        torch._dynamo.config.fail_on_recompile_limit_hit = True

    def checks(self) -> dict[str, Callable[[], dict]]:
        checks = (self.train, self.gradients, self.evaluate, self.resume, self.sample, self.check)
        return {check.__name__: check for check in checks}

    def _train(self, out: Path, *flags: object) -> str:
        return run("train", self.file, "--out", out, "--compile" if self.compile else "--no-compile", *flags).err

    def train(self) -> dict:
        """With evaluations, and with no fast path giving way."""
        said = self._train(self.run_folder)
        fallbacks = [line for line in said.splitlines() if any(words in line for words in FALLBACKS)]
        assert not fallbacks, " ".join(fallbacks)
        assert summary(self.run_folder)["status"] == "done"
        execution = json.loads((self.run_folder / "record.json").read_text())["execution"]
        return execution | {"graphs": torch._dynamo.utils.counters["stats"]["unique_graphs"]}

    def gradients(self) -> dict:
        """Of the first step, against the slow twins in fp32 on the CPU."""
        step = first_step(job(self.file, compile=self.compile))
        with slow_twins():
            want = first_step(job(self.file, device="cpu", precision="fp32"), like=step)
        losses = within(LOSS_LIMIT, loss=abs(step.loss - want.loss) / max(abs(want.loss), SMALLEST_LOSS))
        return losses | within(GRADIENT_LIMIT, gradients=relative_error(step.gradients, want.gradients))

    def evaluate(self) -> dict:
        """The loaded model, against the run's own figure and against the slow twins on the CPU."""
        loss = json.loads(run("eval", self.run_folder, "--json").out)["loss"]
        with slow_twins():
            on_cpu = run("eval", self.run_folder, "--json", *CPU_IN_FP32)
        twin = json.loads(on_cpu.out)["loss"]
        reported = summary(self.run_folder)["eval"]["loss"]
        return within(LOSS_LIMIT, from_the_twins=abs(loss / twin - 1), from_the_run=abs(loss / reported - 1))

    def resume(self) -> dict:
        stopped = self.folder / "stopped"
        self._train(stopped, "--stop-after", 3)
        self._train(stopped)
        return within(RESUME_LIMIT, weights=relative_error(weights(stopped), weights(self.run_folder)))

    def sample(self) -> dict:
        """In fp32 the device must give the CPU's text. In its own precision a near tie may fall the other way."""
        if self.name == "classifier":
            return self._labels()
        words = ["sample", self.run_folder, "--prompt", "Order 12: the [MASK] is"]
        if self.name != "encoder":
            words += ["--max-tokens", 8, "--temperature", 0]
        if self.name == "writer":
            (self.folder / "context.txt").write_text("On day 3, Ada came to the market and sold wool for 12 coins.")
            words += ["--context", self.folder / "context.txt"]
        text = run(*words).out
        exact = run(*words, "--precision", "fp32").out
        with slow_twins():
            want = run(*words, *CPU_IN_FP32).out
        assert exact == want, f"{exact!r} on the device, and {want!r} on the CPU"
        return {"text": text, "as_in_fp32": text == exact}

    def _labels(self) -> dict:
        def probabilities(*flags: str) -> torch.Tensor:
            lines = run("score", self.run_folder, "--data", self.folder / "labels.csv", *flags).out.splitlines()
            return torch.tensor([json.loads(line)["probability"] for line in lines])

        got = probabilities()
        with slow_twins():
            want = probabilities(*CPU_IN_FP32)
        return within(2 * LOSS_LIMIT, probabilities=relative_error(got, want))

    def check(self) -> dict:
        """`treadle check`, which exits 1 if any of its twins differs."""
        result = attempt("check", self.file, "--json")
        assert result.status == 0, result.out + result.err
        return {twin["name"]: twin["difference"] for twin in json.loads(result.out)}


class PostTraining(Family):
    """Its model is a decoder like the others, so only its training is checked."""

    def checks(self) -> dict[str, Callable[[], dict]]:
        checks = [self.train, self.gradients, self.check]
        if self.name != "rl":  # on a GPU, rounding may change a completion, and with it the rest of the run
            checks.append(self.resume)
        return {check.__name__: check for check in checks}


def two_ranks(device: str, folder: Path) -> dict:
    """FSDP and its mixed precision over NCCL, against one process."""
    if device != "cpu" and torch.cuda.device_count() < 2:
        raise SkipTest("it needs two GPUs")
    words = ("train", Family("dense", device, folder).file, "--steps", 3)
    run(*words, "--out", folder / "one")
    result = spawn(*words, "--out", folder / "two", "--ranks", 2, "--layout.shard", 2)
    assert result.status == 0, result.err
    losses = [torch.tensor(list(logged(folder / name).values())) for name in ("two", "one")]
    return within(LOSS_LIMIT, losses=relative_error(*losses))
