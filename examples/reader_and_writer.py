"""Fine-tune a model to classify until it can no longer write, and then add a writer that restores its writing.

python examples/reader_and_writer.py --books a.txt b.txt --test-book c.txt --labelled labels.csv

The table has the columns text and category. It takes about six minutes on one core. See docs/writer.md.
"""

import argparse
import csv
import json
import random
import statistics
from pathlib import Path

import treadle

Record = dict[str, str]

SEQ_LEN = 128
ANSWER_TOKENS = 30
QUESTION = "\nTopic:"
TEMPLATE = "{% for m in messages %}{{ m.content + ('\nTopic:' if m.role == 'user' else eos_token) }}{% endfor %}"


def labelled_texts(table: Path) -> list[Record]:
    """The classification task, shuffled: after a text, write its category."""
    with table.open(encoding="utf-8-sig", newline="") as file:
        records = [{"prompt": row["text"].strip(), "answer": f" {row['category']}"} for row in csv.DictReader(file)]
    random.Random(0).shuffle(records)
    return records


def passages(books: list[Path], count: int) -> list[Record]:
    """The writing task: after 30 words of context and a prompt of 2, write the next 15."""
    words = [word for book in books for word in book.read_text(encoding="utf-8-sig").split()]
    length = 30 + 2 + 15
    stride = max(length, len(words) // count)
    records = []
    for start in range(0, len(words) - length, stride)[:count]:
        passage = words[start : start + length]
        context = " ".join(passage[:30])
        prompt = " ".join(passage[30:32])
        target = " ".join(passage[32:])
        records.append({"context": context, "prompt": f" {prompt}", "target": f" {target}"})
    return records


def save(path: Path, records: list[Record]) -> Path:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def train_models(out: Path, books: list[Path], labelled: list[Record], scale: float) -> None:
    """Pretrain a base model, fine-tune all of it into the reader, and add a writer to the frozen reader."""
    treadle.train("quick", out=out / "base", data=books, model={"depth": 3}, seq_len=SEQ_LEN, tokens=1e6 * scale)

    template = out / "template.jinja"
    template.write_text(TEMPLATE)
    treadle.train(
        "chat",
        out=out / "reader",
        init=out / "base",
        data=save(out / "labels.jsonl", labelled),
        template=template,
        epochs=3 * scale,
        seq_len=SEQ_LEN,
        batch_rows=8,
        optim={"lr": 3e-3},
    )

    treadle.train(
        "writer",
        out=out / "writer",
        init=out / "reader",
        base=out / "base",
        data=save(out / "fields.jsonl", passages(books, 5000)),
        kl_base=0.5,
        epochs=scale,
        seq_len=2048,
        batch_rows=1,
        optim={"lr": 2e-3, "adapter_lr": 2e-3},
    )


def print_accuracy(out: Path, records: list[Record]) -> None:
    """Of the reader by itself, and of the same reader inside the model that has the writer."""
    reader = treadle.load(out / "reader")
    writer = treadle.load(out / "writer")
    right, alone, with_writer = [], [], []
    for record in records:
        text = record["prompt"]
        if len(reader.tokenizer.encode(text + QUESTION)) + ANSWER_TOKENS > SEQ_LEN:
            continue
        right.append(record["answer"])
        alone.append(reader.generate(text + QUESTION, temperature=0, max_tokens=ANSWER_TOKENS))
        with_writer.append(writer.read(text).ask(QUESTION, temperature=0, max_tokens=ANSWER_TOKENS))

    for name, answers in (("alone", alone), ("beside the writer", with_writer)):
        accuracy = statistics.fmean(given == wanted for given, wanted in zip(answers, right, strict=True))
        print(f"The reader's accuracy {name}: {accuracy:.1%} of {len(right)}")
    changed = sum(before != after for before, after in zip(alone, with_writer, strict=True))
    print(f"Answers that changed: {changed}")


def print_writing_loss(out: Path, records: list[Record]) -> None:
    base = treadle.load(out / "base")
    reader = treadle.load(out / "reader")
    writer = treadle.load(out / "writer")
    logprobs: dict[str, list[float]] = {"base": [], "reader": [], "writer": []}
    for record in records:
        target = base.tokenizer.encode(record["target"])
        ids = base.tokenizer.encode(record["context"]) + base.tokenizer.encode(record["prompt"]) + target
        if len(ids) > SEQ_LEN:
            continue
        logprobs["base"] += base.logprobs(ids)[-len(target) :]
        logprobs["reader"] += reader.logprobs(ids)[-len(target) :]
        # The end token is left out, as only the writer was taught where a target ends.
        logprobs["writer"] += writer.read(record["context"]).logprobs(record["prompt"], record["target"])[:-1]
    for name, values in logprobs.items():
        print(f"Writing loss of the {name}: {-statistics.fmean(values):.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--books", type=Path, nargs="+", required=True)
    parser.add_argument("--test-book", type=Path, required=True)
    parser.add_argument("--labelled", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/reader-and-writer"))
    parser.add_argument("--scale", type=float, default=1.0, help="shorten or lengthen all three runs")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)

    labelled = labelled_texts(arguments.labelled)
    test_size = len(labelled) // 20
    train_models(arguments.out, arguments.books, labelled[test_size:], arguments.scale)
    print_accuracy(arguments.out, labelled[:test_size])
    print_writing_loss(arguments.out, passages([arguments.test_book], 300))


if __name__ == "__main__":
    main()
