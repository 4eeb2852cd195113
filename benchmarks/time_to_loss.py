"""`treadle train quick` against the recipe that nanoGPT publishes for CPUs, on any text.

python benchmarks/time_to_loss.py [FILE [FLAGS OF QUICK]]

Both train on the first nine tenths and are scored on the last. The recipe is 2,000 AdamW steps of 12 x 64 bytes on a
GPT of 4 layers and width 128, here from PyTorch's own layers. Without a file, the text is Python's standard library.
Without flags, `quick` has depth 2 and 80,000 tokens, which is enough to match the recipe on a megabyte.
"""

import math
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from common import library_text, show, train
from torch import Tensor, nn

STEPS, WARMUP, ROWS, LENGTH, WIDTH = 2000, 100, 12, 64, 128


class Gpt(nn.Module):
    def __init__(self, symbols: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(symbols, WIDTH)
        self.positions = nn.Embedding(LENGTH, WIDTH)
        layer = nn.TransformerEncoderLayer(
            WIDTH, 4, 4 * WIDTH, 0, "gelu", batch_first=True, norm_first=True, bias=False
        )
        self.body = nn.TransformerEncoder(layer, 4, nn.LayerNorm(WIDTH, bias=False), enable_nested_tensor=False)
        for name, parameter in self.named_parameters():
            if parameter.ndim == 2:
                writes_residual = "out_proj" in name or "linear2" in name
                std = 0.02 / 8**0.5 if writes_residual else 0.02  # 8 matrices add to the residual stream
                nn.init.normal_(parameter, std=std)

    def forward(self, windows: Tensor) -> Tensor:
        causal = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        hidden = self.body(self.tokens(windows[:, :-1]) + self.positions.weight, causal, is_causal=True)
        return F.cross_entropy(F.linear(hidden, self.tokens.weight).flatten(0, 1), windows[:, 1:].flatten())


def recipe(text: bytes, cut: int) -> tuple[float, float]:
    """Bits per byte, and seconds of training."""
    torch.manual_seed(0)
    symbols, ids = torch.tensor(list(text)).unique(return_inverse=True)
    model = Gpt(len(symbols))
    windows = ids[:cut].unfold(0, LENGTH + 1, 1)
    vectors = [parameter for parameter in model.parameters() if parameter.ndim == 1]
    matrices = [parameter for parameter in model.parameters() if parameter.ndim == 2]
    groups = [{"params": vectors, "weight_decay": 0.0}, {"params": matrices, "weight_decay": 0.1}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99))
    started = time.perf_counter()
    for step in range(STEPS):
        cosine = 1e-4 + 9e-4 * (1 + math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP))) / 2
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * (step + 1) / WARMUP if step < WARMUP else cosine
        model(windows[torch.randint(len(windows), (ROWS,))]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    seconds = time.perf_counter() - started
    held_out = ids[cut:].unfold(0, LENGTH + 1, LENGTH)
    with torch.no_grad():
        loss = sum(float(model(rows)) * len(rows) for rows in held_out.split(64)) / len(held_out)
    return loss / math.log(2), seconds


def main() -> None:
    text = Path(sys.argv[1]).read_text(encoding="utf-8") if len(sys.argv) > 1 else library_text(2**20)
    cut = len(text) * 9 // 10
    first = text[:cut].encode()
    last = text[cut:].encode()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "first.txt").write_bytes(first)
        (folder / "last.txt").write_bytes(last)
        flags = sys.argv[2:] or ["--model.depth", "2", "--tokens", "80000"]
        ours = train(folder, "quick", *flags, "--data", folder / "first.txt", "--eval-data", folder / "last.txt")
    bpb, seconds = recipe(first + last, len(first))
    show(bpb=ours["eval"]["bpb"], recipe_bpb=bpb, seconds=ours["train_seconds"], speed=seconds / ours["train_seconds"])


if __name__ == "__main__":
    main()
