import json
import math
import re
from html.parser import HTMLParser

import pytest

from treadle.analysis import page_charts
from treadle.analysis.runs import find_runs

from support import refused, run, story, write_jsonl
from support.logged_runs import LOSSES, write_run, write_scales

MARKUP = "<script>alert(1)<!-- $a_$"


class Page(HTMLParser):
    def __init__(self, *words, out):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        run("report", *words, "--out", out)
        self.source = out.read_text()
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, text):
        self.texts.append(text.strip())


def test_a_run_in_progress_is_drawn_and_what_users_wrote_stays_text(tmp_path):
    (tmp_path / f"{MARKUP}.txt").write_text(story(100))
    (tmp_path / "plain.txt").write_text(story(100, seed=1))
    data = ("--data", tmp_path / f"{MARKUP}.txt", tmp_path / "plain.txt", "--tokenizer", "bytes")
    tiny = ("--model.hidden-size", 16, "--model.num-hidden-layers", 2, "--batch-rows", 2, "--seq-len", 64)
    cadence = ("--steps", 9, "--stop-after", 4, "--eval-every", 2, "--log-every", 1, "--watch.every", 2)
    live = tmp_path / "runs" / f"{MARKUP} live"
    run("train", "moe-laptop", *data, *tiny, *cadence, "--out", live)
    (live / "summary.json").unlink()
    with (live / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')
    done = write_run(tmp_path / "runs" / "done", 3.0, note=f"</td>{MARKUP}")
    stored = json.loads((done / "summary.json").read_text())
    (done / "summary.json").write_text(json.dumps(stored | {"epilogue": {"samples": [f"</pre>{MARKUP}"]}}))

    page = Page(tmp_path / "runs", out=tmp_path / "page.html")
    assert "script" not in page.tags and "<script" not in page.source
    assert {f"{MARKUP} live", f"</pre>{MARKUP}", f"</td>{MARKUP}", "plain"} <= set(page.texts)
    assert any(text.startswith("dead: step 4 of 9") for text in page.texts)
    titles = {"loss", "loss against tokens", "Last loss by source", "lr", "grad_norm"}
    assert titles | {"norm/parameters", f"Loads at step 4 of {MARKUP} live", "optim.lr"} <= set(page.texts)
    assert page.links and all(link.startswith(("#", "data:")) for link in page.links)
    assert not re.search(r"https?:|@import|url\((?!#)", page.source)


def test_fits_are_drawn(tmp_path):
    write_scales(tmp_path / "runs", "adamw", LOSSES)
    for size, loss in ((2000, 3.4), (4000, 3.5)):
        write_run(tmp_path / "runs" / str(size), loss, budget=3.82e17, size=size, **{"optim.name": f"{MARKUP}{size}"})
    page = Page(tmp_path / "runs", "--baseline", "optim.name=adamw", out=tmp_path / "page.html")
    assert {"Scaling laws", "Sizes at one budget"} <= set(page.texts)
    assert any("1.6 + 80.27 C^-0.09188" in text for text in page.texts)
    assert "script" not in page.tags


def test_sources_tags_and_loop_counts_are_told_apart(tmp_path):
    line = {"step": 1}
    for name, loss in (("eval", 3.0), ("eval/loops_1", 3.5), ("eval/loops_4", 2.9)):
        line |= {f"{name}/loss": loss, f"{name}/macro_loss": loss, f"{name}/web/news/loss": loss + 1}
        line |= {f"{name}/books/loss": loss + 2}
        line |= {f"{name}/web/{key}": loss for key in ("loss", "macro_loss", "micro_loss")}
    write_jsonl(write_run(tmp_path / "run", 3.0) / "metrics.jsonl", [line])
    (looped,) = find_runs([tmp_path / "run"])
    by_source = page_charts.loss_by_source({looped: "red"})
    by_loops = page_charts.loss_by_loops({looped: "red"})
    assert [label.get_text() for label in by_source.get_yticklabels()] == ["web/news", "books"]
    assert by_source.lines[0].get_xdata() == pytest.approx([4.0, 5.0])
    assert by_loops.lines[0].get_xydata().tolist() == [[1, 3.5], [4, 2.9]]
    texts = Page(tmp_path / "run", out=tmp_path / "page.html").texts
    assert {"Last loss by source", "web/news", "Last loss by loop count"} <= set(texts)


def test_every_figure_is_shown_once_and_changes_are_marked(tmp_path):
    lines = []
    for step in range(1, 41):
        loss = 2 + 3 / step
        line = {"step": step, "loss": loss + 0.1, "cross_entropy": loss, "z_loss": 0.1, "kl": 1 / step**2}
        line |= {"tokens": 64 * step, "flops": 1e6 * step, "lr": 0.1 / step, "lr/head": 0.5 / step}
        line |= {"mixture/stage": int(step > 25)}
        line |= {f"norm/gradients/layers.{layer}.weight": layer + step for layer in range(30)}
        lines.append(line)
        if step % 10 == 0:
            held_out = {"loss": loss, "macro_loss": loss, "perplexity": math.exp(loss), "accuracy": step / 50}
            held_out |= {"ema/loss": 2 + 4 / step, "web/loss": 1 + 1 / step, "books/loss": 3 + 9 / step}
            lines.append({"step": step} | {f"eval/{key}": value for key, value in held_out.items()})
    write_jsonl(write_run(tmp_path / "run", 3.0, batch_schedule=[[10, 8]]) / "metrics.jsonl", lines)

    page = Page(tmp_path / "run", out=tmp_path / "page.html")
    assert re.findall("<figcaption>(.*?)<", page.source) == [
        *("loss", "cross_entropy", "kl", "eval/*/loss", "eval/accuracy"),
        *("lr", "norm/gradients/*", "tokens"),
    ]
    text = " ".join(page.texts)
    assert {name for line in lines for name in line if name not in text} == {"mixture/stage"}
    assert "lr/head (times 5)" in text
    assert "Dashed lines mark step 11 (batch size 8), step 26 (mixture stage 1)." in text


def test_a_spike_is_still_seen_in_a_long_run_and_a_bad_line_is_named(tmp_path):
    lines = [{"step": step, "grad_norm": 900.0 if step == 1234 else 1.0} for step in range(1, 5000)]
    metrics = write_jsonl(write_run(tmp_path / "run", 3.0) / "metrics.jsonl", lines)
    assert "1000" in Page(tmp_path / "run", out=tmp_path / "page.html").texts  # a tick of the axis
    metrics.write_text('{"step": 1}\n[3]\n')
    assert "line 2" in refused("report", tmp_path / "run", "--out", tmp_path / "page.html")


def test_a_run_with_no_step_yet_and_a_wrong_file(tmp_path):
    folder = write_run(tmp_path / "run", 3.0)
    for name in ("summary.json", "metrics.jsonl"):
        (folder / name).unlink()
    assert "dead: no step yet" in Page(folder, out=tmp_path / "page.html").texts
    assert "not an HTML file" in refused("report", folder, "--out", folder / "config.toml")
