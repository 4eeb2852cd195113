"""The small made-up files that the guides' commands name."""

import csv
import json
import random
from pathlib import Path

from support import story, write_jsonl

NAMES = ("Ada", "Bruno", "Chiyo", "Dara", "Émile", "Farid")
GOODS = ("wool", "flour", "lamps", "rope", "tea", "paper")
COMPLAINTS = {
    "billing": ("I was charged twice for the {}", "The invoice for the {} is wrong", "Please refund the {}"),
    "delivery": ("The {} never arrived", "Where is my parcel of {}?", "The courier left the {} next door"),
    "quality": ("The {} came damp, and torn", "The {} smells odd", "Half of the {} is broken"),
}


def write(folder):
    folder, draw = Path(folder), random.Random(0)
    (folder / "docs").mkdir(parents=True, exist_ok=True)
    (folder / "story.txt").write_text(story(900), encoding="utf-8")
    for number in range(3):
        steps = (f"{n}. Weigh the {draw.choice(GOODS)} and tell {draw.choice(NAMES)}.\n" for n in range(1, 300))
        (folder / "docs" / f"page-{number}.txt").write_text("".join(steps), encoding="utf-8")
    write_jsonl(folder / "chats.jsonl", (_chat(draw) for _ in range(120)))
    with (folder / "labels.csv").open("w", encoding="utf-8", newline="") as file:
        rows = [
            (f"Order {draw.randrange(1000)}: {draw.choice(forms).format(draw.choice(GOODS))}", label)
            for _ in range(60)
            for label, forms in COMPLAINTS.items()
        ]
        csv.writer(file).writerows([("text", "label"), *rows])
    articles = [
        {"title": f"Market {n}", "paragraphs": [_paragraph(draw, 3 * n + k) for k in range(3)]} for n in range(20)
    ]
    (folder / "questions.json").write_text(json.dumps({"version": "1.1", "data": articles}), encoding="utf-8")
    sequences = ("M" + "".join(draw.choices("ACDEFGHIKLMNPQRSTVWY", k=draw.randint(30, 110))) for _ in range(200))
    entries = (f">made-up-{n}\n{residues[:60]}\n{residues[60:]}".strip() + "\n" for n, residues in enumerate(sequences))
    (folder / "proteins.fasta").write_text("".join(entries), encoding="utf-8")
    write_jsonl(folder / "sums.jsonl", ({"prompt": f"What is {n} plus 60?", "answer": n + 60} for n in range(8)))
    sums = ({"question": f"What is {n} plus 60?", "choices": [str(n + 60), str(n)], "answer": 0} for n in range(8))
    write_jsonl(folder / "choices.jsonl", sums)
    write_jsonl(folder / "pairs.jsonl", (_pair(draw) for _ in range(120)))
    return folder


def _chat(draw):
    messages = []
    for _ in range(draw.randint(1, 2)):
        a, b = draw.randrange(50), draw.randrange(50)
        messages += [
            {"role": "user", "content": f"What is {a} plus {b}?"},
            {"role": "assistant", "content": f"It is {a + b}."},
        ]
    return {"messages": messages}


def _pair(draw):
    a, b = draw.randrange(50), draw.randrange(50)
    refusal = draw.choice(("No.", "Ask me later.", "Why would I know that?"))
    return {"prompt": f"What is {a} plus {b}?", "chosen": f"It is {a + b}.", "rejected": refusal}


def _paragraph(draw, day):
    name, goods, price = draw.choice(NAMES), draw.choice(GOODS), f"{draw.randint(2, 99)} coins"
    context = f"On day {day}, {name} came to the market and sold {goods} for {price}."
    answers = {"Who came?": name, "What was sold?": goods, "For how much?": price}
    questions = [
        {"id": f"{day}-{n}", "question": question, "answers": [{"text": text, "answer_start": context.index(text)}]}
        for n, (question, text) in enumerate(answers.items())
    ]
    return {"context": context, "qas": questions}
