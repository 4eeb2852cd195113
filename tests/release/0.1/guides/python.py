import treadle

summary = treadle.train("quick", data="story.txt", out="runs/story", steps=30, optim={"lr": 0.01})
print(summary["eval"]["bpb"])

model = treadle.load("runs/story")
print(model.generate("The weaver", max_tokens=20, temperature=0))
print(model.evaluate("story.txt")["loss"])
print(next(model.score("story.txt"))["logprobs"][:5])

treadle.export("runs/story", "story-model", dtype="bfloat16")


settings = treadle.QuickSettings(data=("story.txt",), steps=5, model=treadle.QuickModelSettings(depth=1), save=False)
treadle.train(settings)

try:
    treadle.train(settings, stepz=9)
except treadle.SettingsError as error:
    print(error)  # unknown setting 'stepz'. Did you mean 'steps'?


from dataclasses import replace

import torch
from torch import nn


class TwoTokens(treadle.Model):
    def __init__(self, vocab_size, width=32):
        super().__init__()
        self.vocab_size = vocab_size
        self.embedding = nn.Embedding(vocab_size, width)
        self.mix = nn.Linear(2 * width, width)

    def forward(self, batch, cache=None):
        x = self.embedding(batch.tokens)  # [B, T, D]
        before = x.roll(1, 1) * (batch.positions > 0)[..., None]  # nothing comes before a document's first token
        return treadle.Output(torch.tanh(self.mix(torch.cat([x, before], -1))))

    def head(self):
        return treadle.Head(self.embedding.weight)


def build():
    job = treadle.build("quick", data="story.txt", out="runs/two-tokens", steps=30)
    torch.manual_seed(job.settings.seed)
    return replace(job, model=TwoTokens(job.model.vocab_size), fingerprints={**job.fingerprints, "model": "two-1"})


assert all(line["status"] != "fail" for line in treadle.check(build))
treadle.train(job := build())
trained = job.model


class Quiet(treadle.TokenObjective):
    def counts(self, batch):
        return super().counts(batch) | {"size": float(batch.real.sum())}

    def terms(self, model, batch, output):
        size = (output.hidden.square().mean(-1) * batch.real).sum()
        return super().terms(model, batch, output) | {"size": 0.01 * size}


job = treadle.build("quick", data="story.txt", out="runs/quiet", steps=10)
treadle.train(replace(job, objective=Quiet(job.tokenizer.byte_lengths)))


class Counting(treadle.Stream):
    def size(self, step):
        return 8

    def rows(self, step, start, stop):
        return treadle.Batch.of_documents([[(step + row + n) % 100 for n in range(16)] for row in range(start, stop)])


job = treadle.build("quick", data="story.txt", out="runs/counting", steps=10, holdout=0)
treadle.train(replace(job, stream=Counting(), fingerprints={"data": "counting-1"}))
