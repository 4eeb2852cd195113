"""Put each fault of docs/guarantees.md into a copy of the source, and see a test of that number fail.

python scripts/inject_faults.py [NUMBER ...]
"""

# ruff: noqa: E501 (an edit a line)

import importlib
import multiprocessing
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LAYOUT, STEP, STORE = "parallel/layout.py", "step.py", "data/tokens/store.py"
TARGETS, TEMPLATES, VALUES = "data/chat/targets.py", "data/chat/templates.py", "settings/values.py"
WEIGH, UPDATE = "microbatch_loss(terms, scales, statistics)", "self.optimizer.update(step)"
WRITER = "data/tokens/store_writer.py"
COUNTS = "layout.objective.counts(batch)"
SINCE_START = 'next(vars(self).setdefault("steps", iter(range(10**9))))'
ZERO_COUNTS = "choices.new_zeros(self.config.num_experts)"

# For each fault: a file, its sound text, and the faulty text that replaces it.
FAULTS = {
    1: [(STEP, WEIGH, f"microbatch_loss(terms, {{n: 1 / max(1, c) / layout.ranks for n, c in {COUNTS}.items()}}, statistics)")],
    2: [(STEP, WEIGH, f"microbatch_loss({{n: terms[n] / c * c for n, c in {COUNTS}.items()}}, scales, statistics)")],
    3: [(STEP, "if result.finite and ", "if ")],
    4: [(STEP, UPDATE, f'{UPDATE}; [w.copy_(w.bfloat16()) for w in self.optimizer.masters.values() if self.job.settings.precision == "bf16"]')],
    5: [("models/decoder/model.py", "Head(self.model.embed_tokens.weight)", "Head(self.model.embed_tokens.weight.detach() if torch.distributed.is_initialized() else self.model.embed_tokens.weight)")],
    6: [("collectives.py", "names_by_group[group].append(name)", "tensor.ndim > 2 or names_by_group[group].append(name)")],
    7: [
        ("models/moe/router.py", ZERO_COUNTS, f'vars(self).setdefault("seen", {ZERO_COUNTS})'),
        ("models/moe/router.py", "        tokens = counts", "        del self.seen\n        tokens = counts"),
    ],
    8: [("models/moe/router.py", "choices.where(real[..., None], NONE)", "choices")],
    9: [("models/decoder/model.py", "Mask(batch.documents,", "Mask(0 * batch.documents,")],
    10: [(TARGETS, "trained[:1] = False", "trained = np.roll(trained, 1)")],
    11: [("data/chat/replies.py", "if through.rstrip().startswith(prompt):", "if True:")],
    12: [(TARGETS, "trained[:1] = False", "trained[:1] = False; trained &= ids != template.end_id")],
    13: [("data/packing.py", "from_numpy(weights)", "from_numpy(weights * (np.roll(tokens, -1, 1) != self.pad_id))")],
    14: [
        (TEMPLATES, "backend.post_processor = ", "_ = "),
        (TEMPLATES, "add_special_tokens=False", "add_special_tokens=True"),
    ],
    15: [("data/chat/conversations.py", "if dropped.any():", 'if dropped.any() and key != "too_long":')],
    16: [("data/chat/conversations.py", "(self.lengths <= limit) & ", "")],
    17: [(TEMPLATES, "self._quoted(given)", "given")],
    18: [
        ("data/read/messages.py", "_arguments(arguments)}", "arguments}"),
        (TARGETS, 'call["function"]["arguments"]["mark"] = ', "# "),
    ],
    19: [
        (WRITER, 'else "<u4")', 'else "<u2")'),
        (WRITER, "np.iinfo(self.dtype).max", "2**32"),
        (WRITER, "np.array(ids, self.dtype)", "np.array(ids).astype(self.dtype)"),
    ],
    20: [(STORE, "cache_key(files), vocabulary, options", "cache_key(files), options")],
    21: [(STEP, "self._reader.get(step)", f"self._reader.get({SINCE_START})")],
    22: [(STEP, UPDATE, f"self.optimizer.update({SINCE_START})")],
    23: [(LAYOUT, "partial(stream.rows, step)", "partial(stream.rows, step * self.ranks)")],
    24: [("run/checkpoints.py", "collectives.on_first_rank(self._clear_leftovers)", "self._clear_leftovers(); self.prune(keep or ())")],
    25: [(LAYOUT, "return [self.blank(read, size, indivisible)]", "return [read(0, 1)]")],
    26: [("data/stream.py", "np.arange(start, stop)", "np.arange(stop - start)")],
    27: [(LAYOUT, "return self.sum_over_ranks(totals)", "return totals")],
    28: [("recipes/encoder/masking.py", '(0, "evaluation", index)', '(np.random.randint(2**31), "evaluation", index)')],
    29: [("models/decoder/formats.py", "@ shift.double() + biases", "@ shift.double()")],
    30: [("models/lora.py", "return base, merged", "base.config = replace(base.config, tie_word_embeddings=False); return base, merged")],
    31: [("parallel/blocks.py", "block.forward = forward = compiled(forward, dynamic=dynamic)", "block.mlp = __import__('torch').compile(block.mlp)")],
    32: [("models/looped/model.py", '(self, context.loop, "k")', '(self, "k")')],
    33: [("ops/device.py", "return peak\n    return None", "return peak\n    return 312e12")],
    34: [(VALUES, "    if kind is str and ", "    if isinstance(value, str):\n        return value\n    if kind is str and ")],
    35: [(VALUES, "        if name not in hints:", "        if name not in hints:\n            continue\n        if False:")],
    36: [
        ("recipes/preference/objective.py", "int(last_slots(batch).sum()) / 2}", "1.0}"),
        ("recipes/preference/objective.py", "rejected, self.settings).sum()", "rejected, self.settings).mean()"),
    ],
    37: [("recipes/shared/dialogue.py", "    if name is None:\n", "    if name is None:\n        frozen = find_model(frozen.model.adapter.base_name) if isinstance(frozen.model, Adapted) else frozen\n")],
    38: [("recipes/shared/dialogue.py", "name or str(settings.init)", 'name or str(settings.run_folder if (settings.run_folder / "model").exists() else settings.init)')],
    39: [("recipes/preference/data.py", "part.lengths.max(1) > limit", "part.lengths.min(1) > limit")],
    40: [("data/chat/judged_rows.py", "    file = writer.", "    for _, trained in replies:\n        trained[: len(__import__('os').path.commonprefix([ids.tolist() for ids, _ in replies]))] = False\n    file = writer.")],
    41: [("recipes/preference/kto.py", "rows[index - 1]", "rows[max(0, index - 1)]")],
    42: [("inference/reward_model.py", "hidden[last_slots(batch)]", "hidden[last_slots(batch).roll(-1, 1)]")],
    43: [("recipes/shared/dialogue.py", "if ours != theirs:", "if False:")],
    44: [("recipes/distill/settings.py", "if self.mix in (0, 1):", "if self.mix == 0:")],
    45: [("recipes/shared/rollouts.py", "batch.weights, self.sampling.temperature)", "batch.weights)")],
    46: [("recipes/rl/build.py", "seed=settings.seed)", "seed=settings.seed, top_k=__import__('json').loads((opened.path / 'generation_config.json').read_text()).get('top_k'))")],
    47: [("recipes/shared/rollouts.py", "tolist(), key) for key, number in own]", "tolist(), (key[0], n)) for n, (key, number) in enumerate(own)]")],
    48: [("recipes/rl/build.py", '.get("stop_ids", ())', '.get("stop_ids", ())[:1]')],
    49: [("recipes/shared/rollouts.py", "        prompt = self.prompts[rollout.prompt].ids\n", "        prompt = self.prompts[rollout.prompt].ids\n        again = np.array(self.tokenizer.encode(rollout.text) or [0])\n        rollout = rollout._replace(ids=again, logprobs=np.zeros(len(again), np.float32))\n")],
    50: [("recipes/rl/advantages.py", "[reward for reward in rewards if reward is not None]", "[reward or 0 for reward in rewards]")],
}  # fmt: skip

# These can also occur in `rl`, whose own tests must then catch them.
FAULTS_IN_RL = {
    36: [
        ("recipes/rl/objective.py", 'divisor = float(batch.extras["divisor"][batch.weights > 0].sum(dtype=torch.float64))', "divisor = 1.0"),
        ("recipes/rl/objective.py", "return terms | reported(", 'return {name: term / extras["divisor"].sum() for name, term in terms.items()} | reported('),
    ],
    38: FAULTS[38],
}  # fmt: skip


def run_tests(tests, words, log):
    import pytest

    os.chdir(tests.parent)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
    os.environ.update(PYTHONPATH=str(tests), COLUMNS="240")
    sys.path.insert(0, str(tests))
    status = pytest.main(["-xq", "--tb=no", *words])
    sys.stdout.flush()
    os._exit(status)


def outcome(tests, *words):
    child = multiprocessing.get_context("fork").Process(target=run_tests, args=(tests, words, tests.parent / "log"))
    child.start()
    child.join()
    return (tests.parent / "log").read_text()


def caught(number, edits, tests, folder):
    """A test in `folder` that fails with the fault and passes without it, with its error. None if there is none."""
    originals = {file: (tests / "treadle" / file).read_text() for file, _, _ in edits}
    for file, sound, faulty in edits:
        text = (tests / "treadle" / file).read_text()
        assert sound in text, f"fault {number}: {file} no longer has {sound!r}"
        (tests / "treadle" / file).write_text(text.replace(sound, faulty, 1))
    name = f"fault_{number:02}"
    files = [str(file) for file in sorted((tests / folder).rglob("test_*.py")) if name in file.read_text()]
    failure = re.search(r"^FAILED ((.*?)( - .*)?)$", outcome(tests, "-k", name, *files), re.MULTILINE)
    for file, text in originals.items():
        (tests / "treadle" / file).write_text(text)
    return failure[1] if failure and "1 passed" in outcome(tests, failure[2]) else None


def main():
    os.environ.update(OMP_NUM_THREADS="1", PYTHONDONTWRITEBYTECODE="1")
    sys.dont_write_bytecode = True
    for slow_to_import in ("torch._dynamo", "transformers.modeling_utils"):
        importlib.import_module(slow_to_import)
    trials = []
    for number in list(map(int, sys.argv[1:])) or FAULTS:
        trials.append((number, FAULTS[number], "."))
        if number in FAULTS_IN_RL:
            trials.append((number, FAULTS_IN_RL[number], "recipes/rl"))
    missed = 0
    with tempfile.TemporaryDirectory() as scratch:
        # The copy lies among the tests, where every process that they start finds it first.
        tests = shutil.copytree(ROOT / "tests", Path(scratch) / "tests", ignore=shutil.ignore_patterns("*.pyc"))
        shutil.copytree(ROOT / "src" / "treadle", tests / "treadle", ignore=shutil.ignore_patterns("*.pyc"))
        shutil.copy(ROOT / "pyproject.toml", scratch)
        for number, edits, folder in trials:
            failure = caught(number, edits, tests, folder)
            if failure is None:
                missed += 1
            print(f"{number:2}  {failure or 'NOT CAUGHT'}", flush=True)
    print(f"{len(trials) - missed} of {len(trials)} injections were caught.")
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
