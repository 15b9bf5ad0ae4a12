"""One training step, beside MONAI's DynUNet of the same shape in PyTorch, on data that it makes.

    python -m benchmarks.step                          on a GPU, in under 8 minutes
    python -m benchmarks.step --backend jax            on a GPU host without TensorFlow
    python -m benchmarks.step --size hippocampus --rounds 3 --peer OTHER_VENV/bin/python

Each variant runs in a process of its own. Both sides take Dice plus cross-entropy and clip,
without deep supervision, on a batch that is already on the device. PyTorch applies AdamW.
voxshard applies its default, Muon, which costs more, except in the variant that says AdamW.
On a CPU, the limit of a step is the rate of a large matrix product, which is measured too.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

SIZES = {
    "brain": {"patch": [128] * 3, "channels": 4, "classes": 4, "filters": 32, "stages": 6},
    "hippocampus": {"patch": [40, 56, 40], "channels": 1, "classes": 3, "filters": 32, "stages": 4},
    "tiny": {"patch": [8] * 3, "channels": 2, "classes": 2, "filters": 2, "stages": 2},
}
BATCH = 2
# So many steps are queued before one is waited for.
ROW = 4
# Each has a program and its options. PyTorch's compiler comes last, as it may take longest.
VARIANTS = {
    "voxshard, mixed, augmented": ("step_voxshard", "mixed", "augmented"),
    "voxshard, mixed": ("step_voxshard", "mixed"),
    "voxshard, float32": ("step_voxshard",),
    "PyTorch, mixed": ("step_torch", "mixed"),
    "PyTorch, float32": ("step_torch",),
    "voxshard, mixed, AdamW": ("step_voxshard", "mixed", "adamw"),
    "voxshard, mixed, channels first": ("step_voxshard", "mixed", "first"),
    "voxshard, mixed, channels last": ("step_voxshard", "mixed", "last"),
    "PyTorch, mixed, compiled": ("step_torch", "mixed", "compiled"),
}
RATIOS = {
    "mixed precision against float32": ("voxshard, mixed", ["voxshard, float32"]),
    "against PyTorch's best, mixed": (
        "voxshard, mixed",
        ["PyTorch, mixed", "PyTorch, mixed, compiled"],
    ),
    "against PyTorch's best, mixed, both with AdamW": (
        "voxshard, mixed, AdamW",
        ["PyTorch, mixed", "PyTorch, mixed, compiled"],
    ),
    "against PyTorch, float32": ("voxshard, float32", ["PyTorch, float32"]),
}


def measure(step, wait, seconds):
    """For the variants' programs: `step` starts one, and `wait` blocks until it is done."""
    started = time.monotonic()
    wait(step())
    first = time.monotonic() - started
    wait([step() for _ in range(2)][-1])
    rates, started = [], time.monotonic()
    while time.monotonic() - started < seconds:
        begun = time.monotonic()
        loss = wait([step() for _ in range(ROW)][-1])
        rates.append(ROW * BATCH / (time.monotonic() - begun))
    rate = statistics.median(rates)
    return {
        "patches_per_second": rate,
        "compile_seconds": max(0.0, first - BATCH / rate),
        "loss": loss,
    }


def run_variant(name, options, seconds_left):
    program, *chosen = VARIANTS[name]
    python = options.peer if program == "step_torch" else sys.executable
    switches = {
        one: one in chosen for one in ("mixed", "augmented", "adamw", "compiled", "first", "last")
    }
    task = SIZES[options.size] | switches | {"seconds": options.seconds, "backend": options.backend}
    command = [python, "-m", f"benchmarks.{program}", json.dumps(task)]
    try:
        done = subprocess.run(
            command,
            capture_output=True,
            text=True,
            timeout=seconds_left,
            cwd=Path(__file__).parents[1],
            check=True,
        )
    except subprocess.TimeoutExpired:
        print(f"{name}: not measured: out of time", flush=True)
        return None
    except subprocess.CalledProcessError as error:
        print(f"{name}: not measured: {error.stderr.strip().splitlines()[-1:]}", flush=True)
        return None
    result = json.loads(done.stdout.splitlines()[-1])
    print(
        f"{name}: {result['patches_per_second']:.2f} patches/s, peak {result['peak_gb']:.2f} GB, "
        f"compiled in {result['compile_seconds']:.0f} s, {result['parameters']:,} parameters, "
        f"loss {result['loss']:.3f} ({result['where']})",
        flush=True,
    )
    if "operations" in result:
        from benchmarks.measure import matrix_rate  # The peer's Python lacks what it imports.

        reached = result["operations"] * result["patches_per_second"]
        limit = matrix_rate("bfloat16" if switches["mixed"] else "float32")
        print(
            f"  {reached / limit:.0%} of the matrix rate of {limit / 1e9:.0f} GFLOP/s", flush=True
        )
    return result["patches_per_second"]


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--size", choices=SIZES, default="brain")
    parser.add_argument("--backend", choices=("tensorflow", "jax"))
    parser.add_argument("--peer", default=sys.executable, help="a Python with torch and monai")
    parser.add_argument("--seconds", type=float, default=8, help="of timed steps for each variant")
    parser.add_argument(
        "--rounds", type=int, default=1, help="times to go through the variants; the median counts"
    )
    parser.add_argument(
        "--only",
        type=int,
        nargs="+",
        default=range(len(VARIANTS)),
        help="variants, by their place from 0",
    )
    options = parser.parse_args(argv)
    rates = {}
    for _ in range(options.rounds):
        deadline = time.monotonic() + 7.5 * 60
        for name in (list(VARIANTS)[index] for index in options.only):
            if rate := run_variant(name, options, max(1, deadline - time.monotonic())):
                rates.setdefault(name, []).append(rate)
    rates = {name: statistics.median(found) for name, found in rates.items()}
    for title, (ours, others) in RATIOS.items():
        if ours in rates and rates.keys() & others:
            print(f"{title}: {rates[ours] / max(rates.get(name, 0) for name in others):.2f} times")
    if {"voxshard, mixed", "voxshard, mixed, augmented"} <= rates.keys():
        print(
            "augmentation: "
            f"{1 - rates['voxshard, mixed, augmented'] / rates['voxshard, mixed']:.1%} of the step"
        )
    return rates


if __name__ == "__main__":
    main()
