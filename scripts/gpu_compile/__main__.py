"""Compile treadle's blocks, loss and optimizer for GPUs that are not here, and check that the kernels fit each card.

    python scripts/gpu_compile [--quick] [CARD ...]

It shows that the code compiles, forward and backward, and how much shared memory it needs. It shows no value or speed.
It needs Linux, g++, and the Triton that `make gpu-compile` installs.
"""

import argparse
import multiprocessing
import os
import sys
from collections.abc import Callable
from functools import partial

import absent_card
from absent_card import CARDS, Card

MOST_BYTES_A_LOGIT = 15
COUNTED_CARD = "H100"
"""For this card, two of the fast paths are counted beside the plain ones."""


def shared_memory(run: Callable[[], object], card: Card) -> int:
    """Builds the kernels that `run` generates. Returns the most shared memory that any of them needs."""
    with absent_card.lowering() as generated:
        run()
    assert generated.kernels, "no kernel was generated"
    return max(absent_card.build(kernel, card) for kernel in generated.kernels)


def problem_of(run: Callable[[], object], card: Card) -> tuple[str | None, int]:
    """Why these kernels would not run on the card, or None; and the shared memory that they need."""
    try:
        needed = shared_memory(run, card)
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        return f"does not compile: {cause}", 0
    if needed > card.shared_memory_per_block_optin:
        return f"needs {needed:,} bytes of shared memory", needed
    return None, needed


def check_card(name: str, quick: bool) -> tuple[str, bool]:
    """Takes over the process. Returns the card's report, and whether it passed."""
    card = CARDS[name]
    absent_card.pretend(card)
    import cases  # only now, as the compiler asks about the card when it is imported
    import traffic

    chosen = [case for case in cases.all_cases() if name in case.quick_on or not quick]
    problems = []
    most = 0
    for case in chosen:
        problem, needed = problem_of(case.run, card)
        most = max(most, needed)
        if problem is not None:
            problems.append(f"{case.name}: {problem}")
    notes = []
    for fault in cases.known_faults():
        if fault.card != name:
            continue
        problem, _ = problem_of(fault.run, card)
        if problem is not None and fault.symptom in problem:
            notes.append(f"As expected, {fault.name} {problem[:100]}")
        else:
            problems.append(f"{fault.name}: it must fail with '{fault.symptom}', and the check found: {problem}")

    line = f"{len(chosen)} cases, at most {most:,} of {card.shared_memory_per_block_optin:,} bytes of shared memory"
    if card.major >= 8:  # in fp16 the logits are computed twice
        moved = traffic.bytes_a_logit()
        line += f"; the loss moves {moved:.1f} bytes a logit"
        if moved > MOST_BYTES_A_LOGIT:
            problems.append(f"loss: more than {MOST_BYTES_A_LOGIT} bytes a logit")
    if name == COUNTED_CARD and not quick:
        notes += traffic.comparisons()
    verdict = "FAIL" if problems else "pass"
    return "\n  ".join([f"{name:5} {verdict}  {line}", *problems, *notes]), not problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cards", nargs="*", default=list(CARDS), help=f"default: {', '.join(CARDS)}")
    parser.add_argument("--quick", action="store_true", help="only attention, the loss and a few blocks")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="cards at a time")
    arguments = parser.parse_args()
    unknown = set(arguments.cards) - set(CARDS)
    if unknown:
        parser.error(f"unknown card {unknown.pop()}. Choose among {', '.join(CARDS)}.")

    all_passed = True
    with multiprocessing.get_context("fork").Pool(min(arguments.jobs, len(CARDS)), maxtasksperchild=1) as pool:
        for report, passed in pool.imap(partial(check_card, quick=arguments.quick), arguments.cards):
            print(report, flush=True)
            all_passed &= passed
    sys.exit(0 if all_passed else 1)


if __name__ == "__main__":
    main()
