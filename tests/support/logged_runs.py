"""Run folders written by hand, and Marin's published figures to fill them with."""

import json
import math

import tomli_w

from support import write_jsonl

BUDGETS = (3.82e17, 2.81e18, 1.16e19, 3.46e19)
LOSSES = (3.5422, 3.2273, 3.0195, 2.8857)
SPEEDS = (433_986, 294_726, 219_720, 171_912)


def write_run(folder, loss, *, speed=1000, budget=1e12, tokens=10**6, size=1000, status="done", **more):
    """Its first hundred steps are slow, so only a speed taken from the last hundred is `speed`."""
    prints = {"eval_data": more.pop("text", "a" * 32), "tokenizer": more.pop("tokenizer", "b" * 32)}
    device, scored, config = more.pop("device", "cpu"), more.pop("scored", 1000), more.pop("config", {})
    figures = {"loss": loss, "tokens": scored, "bpb": loss * scored / 4000 / math.log(2)}
    result = figures | {"macro_loss": 9 - loss, "sources": {"web/news": figures | {"loss": loss + 1}}}
    result |= more.pop("result", {})
    wobble, facts = more.pop("wobble", 0), more.pop("facts", {})
    given = more.pop("given", None)
    definition = {"seed": 0, "seq_len": 64, "holdout": 0.05, "steps": 200, "optim.name": "adamw"}
    definition |= {"model.vocab_size": 128_256} | more
    definition |= {f"{key} (by content)": value for key, value in prints.items()}
    summary = {"status": status, "tokens": tokens, "flops": 1.5 * budget, "budget": budget, "train_seconds": 7.0}
    summary |= {"active_parameters": size, "tokens_per_s": 1, "eval": result}
    record = {"definition": definition, "fingerprints": prints, "hardware": {"device": device}, "data": facts}
    record["given"] = list(more) if given is None else given
    folder.mkdir(parents=True)
    (folder / "record.json").write_text(json.dumps(record))
    (folder / "summary.json").write_text(json.dumps(summary))
    (folder / "config.toml").write_text(tomli_w.dumps(config))
    times = {1: 50, 100: 90}
    for step, pace in ((125, 1 + wobble), (150, 1 - wobble), (175, 1 + wobble), (200, 1 - wobble)):
        times[step] = times[step - 25] + pace * tokens / 8 / speed
    lines = [{"step": n, "loss": loss, "tokens": tokens * n // 200, "train_seconds": t} for n, t in times.items()]
    write_jsonl(folder / "metrics.jsonl", lines)
    return folder


def write_scales(folder, name, losses, speeds=SPEEDS):
    for n, (budget, loss, speed) in enumerate(zip(BUDGETS, losses, speeds, strict=False)):
        write_run(folder / f"{name}{n}", loss, speed=speed, budget=budget, width=512 + 256 * n, **{"optim.name": name})
