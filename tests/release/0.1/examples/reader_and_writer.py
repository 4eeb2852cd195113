"""Why writers exist: tune a model to classify until it can no longer write, then give it its writing back.

python examples/reader_and_writer.py --books a.txt b.txt --test-book c.txt --labelled labels.csv

The table has the columns text and category. It takes about six minutes on one core.
"""

import argparse
import csv
import json
import random
import statistics
from pathlib import Path

import treadle

QUESTION = "\nTopic:"
TEMPLATE = "{% for m in messages %}{{ m.content + ('\nTopic:' if m.role == 'user' else eos_token) }}{% endfor %}"


def passages(books: list[Path], count: int) -> list[dict[str, str]]:
    """The writing task: after 30 words of context and a prompt of 2, write the next 15."""
    words = [word for book in books for word in book.read_text(encoding="utf-8-sig").split()]
    found = []
    for start in range(0, len(words) - 47, max(47, len(words) // count))[:count]:
        context, prompt, target = (" ".join(words[start + a : start + b]) for a, b in ((0, 30), (30, 32), (32, 47)))
        found.append({"context": context, "prompt": f" {prompt}", "target": f" {target}"})
    return found


def save(path: Path, records: list[dict[str, str]]) -> Path:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--books", type=Path, nargs="+", required=True)
    parser.add_argument("--test-book", type=Path, required=True)
    parser.add_argument("--labelled", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/reader-and-writer"))
    parser.add_argument("--scale", type=float, default=1.0, help="shorten or lengthen all three runs")
    arguments = parser.parse_args()
    out, scale = arguments.out, arguments.scale
    out.mkdir(parents=True, exist_ok=True)
    with arguments.labelled.open(encoding="utf-8-sig", newline="") as file:
        pairs = [{"prompt": row["text"].strip(), "answer": f" {row['category']}"} for row in csv.DictReader(file)]
    random.Random(0).shuffle(pairs)
    questions, pairs = pairs[: len(pairs) // 20], pairs[len(pairs) // 20 :]
    (out / "template.jinja").write_text(TEMPLATE)

    base, reader, writer = out / "base", out / "reader", out / "writer"
    treadle.train("quick", out=base, data=arguments.books, model={"depth": 3}, seq_len=128, tokens=1e6 * scale)
    tuning = {"template": out / "template.jinja", "seq_len": 128, "batch_rows": 8, "optim": {"lr": 3e-3}}
    treadle.train("chat", out=reader, init=base, data=save(out / "labels.jsonl", pairs), epochs=3 * scale, **tuning)
    fields = save(out / "fields.jsonl", passages(arguments.books, 5000))
    writing = {"kl_base": 0.5, "seq_len": 2048, "batch_rows": 1, "optim": {"lr": 2e-3, "adapter_lr": 2e-3}}
    treadle.train("writer", out=writer, init=reader, base=base, data=fields, epochs=scale, **writing)

    base, reader, writer = map(treadle.load, (base, reader, writer))
    greedy = {"temperature": 0, "max_tokens": 30}
    questions = [pair for pair in questions if len(reader.tokenizer.encode(pair["prompt"] + QUESTION)) + 30 <= 128]
    before = [reader.generate(pair["prompt"] + QUESTION, **greedy) for pair in questions]
    after = [writer.read(pair["prompt"]).ask(QUESTION, **greedy) for pair in questions]
    for name, answers in (("alone", before), ("beside the writer", after)):
        accuracy = statistics.fmean(answer == pair["answer"] for answer, pair in zip(answers, questions, strict=True))
        print(f"The reader's accuracy {name}: {accuracy:.1%} of {len(questions)}")
    print(f"Answers that changed: {sum(a != b for a, b in zip(before, after, strict=True))}")

    # The end token is left out, as only the writer was taught where a field ends.
    losses: dict[str, list[float]] = {"base": [], "reader": [], "writer": []}
    for item in passages([arguments.test_book], 300):
        context, prompt, target = (base.tokenizer.encode(item[part]) for part in ("context", "prompt", "target"))
        if len(context + prompt + target) <= 128:
            losses["base"] += base.logprobs(context + prompt + target)[-len(target) :]
            losses["reader"] += reader.logprobs(context + prompt + target)[-len(target) :]
            losses["writer"] += writer.read(item["context"]).logprobs(item["prompt"], item["target"])[:-1]
    for name, logprobs in losses.items():
        print(f"Writing loss of the {name}: {-statistics.fmean(logprobs):.3f}")


if __name__ == "__main__":
    main()
