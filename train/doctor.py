"""The `doctor` command. It prints each line at once, as a broken driver may end the process."""

import os
import textwrap
from functools import partial

from prep.core.advice import as_typed
from train.backend.cache import keep_compiled_programs
from train.backend.diagnosis import Outcome, diagnose, gather
from train.backend.memory import is_out_of_memory
from train.backend.startup import choose_backend, start_backend

_LONGEST_ERROR = 600
_say = partial(print, flush=True)


def doctor(name: str | None) -> bool:
    """Reports on the machine, tries the back end, and returns whether all is in order."""
    name = choose_backend(name)
    facts = gather(name)
    _say(*facts.lines(), sep="\n")
    if facts.cards.listed:
        # A back end tells what is wrong with a card only in its log, as warnings and errors.
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")
    keep_compiled_programs(name)
    outcome, sound = _try_device()
    problems = diagnose(facts, outcome)
    for problem in problems:
        _say(f"\nProblem: {problem.cause}\n\n    {as_typed(problem.command)}")
    if problems:
        _say("\nThen run the doctor again. Run any pip command in voxshard's own folder.")
    elif outcome == "failed":
        _say("\nProblem: the trial failed, for no usual cause. Please report this output.")
    elif not sound:
        _say(
            "\nProblem: the lines marked WRONG are off by more than rounding. Try the other "
            "--backend, or --precision float32, and please report this output."
        )
    else:
        _say(f"\nAll is in order. Training will run on the {outcome.upper()}.")
    return sound and not problems


def _try_device() -> tuple[Outcome, bool]:
    """Runs the trial, and returns its outcome and whether every result was right."""
    sound = True
    try:
        backend = start_backend(check_card=False)
        from train.fit.trial import trial

        device = backend.device
        _say(f"Device: {device.description}, with {device.memory_bytes / 1e9:.1f} GB to use")
        _say(f"Precision: {device.auto_precision}, unless --precision gives another")
        for check in trial(backend):
            _say(check.text + ("" if check.passed else "  WRONG"))
            sound &= check.passed
    except Exception as error:  # Whatever it is, the report must hold it.
        text = f"{type(error).__name__}: {error}".replace(os.path.expanduser("~/"), "~/")
        _say(f"Error: {textwrap.shorten(text, _LONGEST_ERROR)}")
        return "out of memory" if is_out_of_memory(error, surely=True) else "failed", False
    return "gpu" if device.is_gpu else "cpu", sound
