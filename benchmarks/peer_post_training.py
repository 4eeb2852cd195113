"""Times the steps of TRL's DPO and GRPO trainers on a CPU, for side_by_side.py.

The whole model is trained, in fp32 and without activation checkpointing. A step includes the reference model's pass, or
drawing the completions.
"""

import argparse
import json
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from common import show
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer
from workloads import GROUP_SIZE, MAX_TOKENS, RECORDS_A_STEP

from treadle.inference.numbers import read_number


class StepTimer(TrainerCallback):
    def __init__(self) -> None:
        self.step_ends: list[float] = []

    def on_step_end(self, *arguments: Any, **keywords: Any) -> None:
        self.step_ends.append(time.perf_counter())

    def median_seconds(self) -> float:
        """The first step, which warms up, is left out."""
        return statistics.median(end - start for start, end in pairwise(self.step_ends))


def open_model(name: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def as_chat(role: str, text: str) -> list[dict[str, str]]:
    return [{"role": role, "content": text}]


def dpo(model: str, records: list[dict[str, Any]], common: dict[str, Any]) -> Any:
    pairs = []
    for record in records:
        replies = {side: as_chat("assistant", record[side]) for side in ("chosen", "rejected")}
        pairs.append({"prompt": as_chat("user", record["prompt"]), **replies})
    return DPOTrainer(
        model=open_model(model),
        ref_model=open_model(model),
        args=DPOConfig(per_device_train_batch_size=RECORDS_A_STEP["dpo"], beta=0.1, **common),
        train_dataset=Dataset.from_list(pairs),
        processing_class=AutoTokenizer.from_pretrained(model),
    )


def grpo(model: str, records: list[dict[str, Any]], common: dict[str, Any]) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(model)

    def right_number(completions: list[Any], completion_ids: list[Any], answer: list[str], **_: Any) -> list[float]:
        """As treadle's reward `number`."""
        rewards = []
        for [reply], ids, wanted in zip(completions, completion_ids, answer, strict=True):
            finished = ids[-1] == tokenizer.eos_token_id
            rewards.append(float(finished and read_number(reply["content"]) == read_number(wanted)))
        return rewards

    problems = [{"prompt": as_chat("user", record["prompt"]), "answer": str(record["answer"])} for record in records]
    config = GRPOConfig(
        per_device_train_batch_size=RECORDS_A_STEP["grpo"] * GROUP_SIZE,
        num_generations=GROUP_SIZE,
        max_completion_length=MAX_TOKENS,
        scale_rewards="none",
        beta=0.0,
        **common,
    )
    return GRPOTrainer(
        model=open_model(model),
        reward_funcs=right_number,
        args=config,
        train_dataset=Dataset.from_list(problems),
        processing_class=tokenizer,
    )


def main() -> None:
    trainers = {"dpo": dpo, "grpo": grpo}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=trainers)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("steps", type=int, help="with the first, which is not timed")
    arguments = parser.parse_args()
    with arguments.data.open(encoding="utf-8") as lines:
        records = [json.loads(line) for line in lines]

    timer = StepTimer()
    with tempfile.TemporaryDirectory() as folder:
        common = {
            "output_dir": folder,
            "max_steps": arguments.steps,
            "learning_rate": 1e-5,
            "optim": "adamw_torch_fused",
            "use_cpu": True,
            "save_strategy": "no",
            "report_to": "none",
            # TRL's defaults for these three suit a GPU, and would slow it down here.
            "bf16": False,
            "gradient_checkpointing": False,
            "pad_to_multiple_of": None,
        }
        trainer = trainers[arguments.workload](arguments.model, records, common)
        trainer.add_callback(timer)
        trainer.train()
    show(step_seconds=timer.median_seconds())


if __name__ == "__main__":
    main()
