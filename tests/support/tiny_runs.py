"""The smallest run of each recipe, on made-up data."""

from support import TESTS, chat, guide_data, story, write_jsonl

LOOPED = TESTS / "golden" / "looped" / "tiny"
JUDGE = TESTS / "golden" / "post" / "tiny" / "reward"
_ENCODER = "--model.hidden-size 32 --model.num-attention-heads 2 --model.intermediate-size 32 --tokenizer bpe:300"
_MOE = "--model.hidden-size 32 --model.num-hidden-layers 2 --model.head-dim 16 --model.num-experts 4"
_MOE += " --model.moe-intermediate-size 16 --model.shared-expert-intermediate-size 16 --model.sliding-window 8"
RUNS = {
    "quick": "quick --data {}/story.txt --model.depth 2 --model.dropout 0.1 --seq-len 32 --ema 0.9 --tokenizer bpe:300",
    "dense": "dense-tiny --data {}/lines.jsonl --tokenizer bpe:300 --isolate-documents --seq-len 48",
    "moe": f"moe-laptop --data {{}}/lines.jsonl --tokenizer bpe:300 --seq-len 48 {_MOE}",
    "chat": "chat --init {}/base --data {}/chats.jsonl --seq-len 192 --sample-replies 0",
    "lora": "chat --init {}/base --data {}/chats.jsonl --seq-len 192 --sample-replies 0 --adapter.rank 2",
    "looped": "chat --init {looped}/model --data {}/chats.jsonl --seq-len 192 --sample-replies 0 --loops 1 2 3",
    "dpo": "dpo --init {}/base --data {}/pairs.jsonl --seq-len 128",
    "kto": "kto --init {}/base --data {}/pairs.jsonl --seq-len 128",
    "reward": "reward --init {}/base --data {}/pairs.jsonl --seq-len 128",
    "distill": "distill --init {}/base --teacher {}/teacher --data {}/chats.jsonl --seq-len 192",
    "on-policy": "distill --init {}/base --teacher {}/teacher --data {}/chats.jsonl --on-policy --max-tokens 3",
    "rl": "grpo --init {}/base --data {}/chats.jsonl --reward {judge} --group-size 2 --max-tokens 3",
    "writer": "writer --init {}/base --data {}/questions.json --seq-len 128 --writer-rank 2 --kl-base 0.1",
    "encoder": f"encoder-laptop --data {{}}/lines.jsonl --seq-len 64 {_ENCODER}",
    "classifier": f"classifier --data {{}}/labels.csv --seq-len 64 {_ENCODER}",
}


def prepare(folder):
    guide_data.write(folder)
    write_jsonl(folder / "lines.jsonl", ({"text": story(1 + n % 3, seed=n)} for n in range(200)))
    chat.write_decoder(folder / "base")
    chat.write_decoder(folder / "teacher", seed=1)
    return folder


def words(name, folder, steps=4):
    """What follows `treadle train` or `treadle check`."""
    flags = ["--steps", str(steps), "--batch-rows", "4", "--eval-rows", "2"]
    return [word.format(folder, looped=LOOPED, judge=JUDGE) for word in RUNS[name].split()] + flags
