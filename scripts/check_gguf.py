"""Export models as GGUF, and compare a real llama.cpp with treadle: token ids, greedy continuations and chat replies.

python scripts/check_gguf.py MODEL... [--dtype float32] [--ollama]

llama-server must be on the PATH (conda-forge has it, as llama.cpp), and for --ollama also ollama.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import treadle

TEXTS = [
    "The weaver came to the market at dawn, and",
    "ROMEO:\nWhat light",
    "It'S 12345 pence,  isn't it?\n\n357\tZoë's café: 日本語 🙂 ",
    "def add(a, b):\n    return a + b\n\n\n",
]
QUESTION = {"role": "user", "content": "Can I have a small latte, please?"}
CONVERSATIONS = [
    [QUESTION],
    [{"role": "system", "content": "Answer in one sentence."}, {"role": "user", "content": "What is a loom?"}],
    [QUESTION, {"role": "assistant", "content": "Anything else?"}, {"role": "user", "content": "No, that is all."}],
]
CONTINUED_TOKENS = 24
REPLY_TOKENS = 96

Post = Callable[..., dict[str, Any]]
Comparison = tuple[str, Any, Any]
"""What was compared, the other program's result, and treadle's."""


@contextmanager
def serving(start: Callable[[int], subprocess.Popen], ready_path: str) -> Iterator[Post]:
    """Runs a server on a free local port, and gives a function that posts JSON to it."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    client = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path: str, **body: Any) -> dict[str, Any]:
        try:
            with client.open(f"http://127.0.0.1:{port}{path}", json.dumps(body).encode()) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            sys.exit(f"{path} failed: {error.read().decode(errors='replace')}")

    server = start(port)
    try:
        while True:
            if server.poll() is not None:
                sys.exit(f"This ended before it was ready: {server.args}")
            try:
                client.open(f"http://127.0.0.1:{port}{ready_path}").close()
                break
            except OSError:
                time.sleep(0.1)
        yield post
    finally:
        server.terminate()
        server.wait()


def conversations(loaded: Any) -> Iterator[tuple[list[dict[str, str]], list[int], list[int]]]:
    """Each that the template takes, with its prompt's ids and treadle's greedy reply."""
    if not loaded.tokenizer.config.get("chat_template"):
        return
    for messages in CONVERSATIONS:
        try:
            prompt = loaded.prompter.template.ids(messages, prompt=True)
        except treadle.InputError:  # it takes no system message
            continue
        yield messages, prompt, loaded.generate_ids(prompt, temperature=0, max_tokens=REPLY_TOKENS)


def in_llama_cpp(loaded: Any, file: Path) -> Iterator[Comparison]:
    def start(port: int) -> subprocess.Popen:
        exact = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off", "--reasoning-format", "none"]
        command = ["llama-server", "-m", str(file), "--port", str(port), "--jinja", "-np", "1", "-t", "1", *exact]
        return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    with serving(start, "/health") as post:
        for text in TEXTS:
            yield "ids", post("/tokenize", content=text)["tokens"], loaded.tokenizer.encode(text)
            prompt = loaded.prompter.text_ids(text)
            count = min(CONTINUED_TOKENS, loaded.model.context_length - len(prompt) - 1)
            if count > 0:
                theirs = post("/completion", prompt=prompt, temperature=0, n_predict=count, return_tokens=True)
                yield "continuation", theirs["tokens"], loaded.generate_ids(prompt, temperature=0, max_tokens=count)
        for messages, prompt, reply in conversations(loaded):
            text = post("/apply-template", messages=messages)["prompt"]
            yield "chat prompt", post("/tokenize", content=text, add_special=True)["tokens"], prompt
            choice = post("/v1/chat/completions", messages=messages, temperature=0, max_tokens=REPLY_TOKENS)
            choice = choice["choices"][0]
            theirs = (choice["message"]["content"].strip(), choice["finish_reason"] == "stop")
            yield "reply, and whether it stopped", theirs, as_reply(loaded, reply)


def in_ollama(loaded: Any, file: Path) -> Iterator[Comparison]:
    environment = os.environ | {"HOME": str(file.parent), "OLLAMA_NO_CLOUD": "1"}

    def start(port: int) -> subprocess.Popen:
        environment["OLLAMA_HOST"] = f"127.0.0.1:{port}"
        quiet = subprocess.DEVNULL
        return subprocess.Popen(["ollama", "serve"], env=environment, stdout=quiet, stderr=quiet)

    with serving(start, "/api/version") as post:
        create = ["ollama", "create", "exported", "-f", str(file.with_name("Modelfile"))]
        subprocess.run(create, env=environment, check=True, capture_output=True)
        options = {"temperature": 0, "num_thread": 1, "num_predict": CONTINUED_TOKENS}
        for text in TEXTS:
            theirs = post("/api/generate", model="exported", prompt=text, raw=True, stream=False, options=options)
            yield "prompt length", theirs["prompt_eval_count"], len(loaded.prompter.text_ids(text))
        options["num_predict"] = REPLY_TOKENS
        for messages, prompt, reply in conversations(loaded):
            answer = post("/api/chat", model="exported", messages=messages, stream=False, options=options)
            yield "chat prompt length", answer["prompt_eval_count"], len(prompt)
            theirs = (answer["message"]["content"].strip(), answer["done_reason"] == "stop")
            yield "reply, and whether it stopped", theirs, as_reply(loaded, reply)


def as_reply(loaded: Any, ids: list[int]) -> tuple[str, bool]:
    return "".join(loaded.as_text(ids)).strip(), ids[-1] in loaded.stop_ids()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--dtype", default="float16", help="rounding can flip a greedy choice; float32 does not round")
    parser.add_argument("--ollama", action="store_true")
    arguments = parser.parse_args()
    programs = {"llama.cpp": in_llama_cpp}
    if arguments.ollama:
        programs["Ollama"] = in_ollama
    differences = 0
    for model in arguments.models:
        loaded = treadle.load(model, device="cpu", quantize="off")
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, "model.gguf")
            treadle.export(model, file, dtype=arguments.dtype)
            for program, compare in programs.items():
                for what, theirs, ours in compare(loaded, file):
                    if theirs == ours:
                        print(f"same       {model}, {program}: {what}: {str(ours)[:80]}")
                    else:
                        differences += 1
                        print(f"DIFFERENT  {model}, {program}: {what}\n  theirs:  {theirs}\n  treadle: {ours}")
    sys.exit(1 if differences else 0)


if __name__ == "__main__":
    main()
