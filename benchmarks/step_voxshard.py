"""Our side of `step.py`: the product's own step, on either back end."""

import json
import math
import os
import re
import resource
import sys

from benchmarks.step import BATCH, measure
from prep.core.plan import Network
from prep.core.process import reuse_freed_memory
from train.backend.startup import choose_backend, start_backend


def operations_per_patch(weights, patch):
    """Counts the convolutions' multiplications and additions, forwards and for both gradients."""
    total = 0
    for name, array in weights.items():
        if name.endswith("/kernel"):
            stage = int(re.sub(r"\D", "", name) or 0) + ("expand" in name)
            total += 2 * 3 * array.size * math.prod(patch) / 8**stage
    return total


def run(task):
    for switch, layout in (("first", "nchw"), ("last", "nhwc")):
        if task[switch]:
            os.environ["XLA_FLAGS"] = f"--xla_gpu_force_conv_{layout}"
    choose_backend(task["backend"])
    backend = start_backend().first_devices(1)
    from keras import ops

    from train.augment.batch import Patches
    from train.data.batches import made_up_batch, sampler_of
    from train.fit.step import Trainer
    from train.fit.trial import made_up_config

    def unchanged(batch):
        weight = ops.ones_like(batch.label, "float32")
        return Patches(
            ops.cast(batch.image, "float32"), batch.label, weight, batch.covariates, batch.unknown
        )

    stages, patch = task["stages"], tuple(task["patch"])
    strides, kernels = ((1, 1, 1), *[(2, 2, 2)] * (stages - 1)), ((3, 3, 3),) * stages
    mixed = "mixed_float16" if backend.device.is_gpu else "mixed_bfloat16"
    config = made_up_config(
        backend,
        patch,
        task["channels"],
        task["classes"],
        network=Network(strides, kernels, task["filters"]),
        batch_size=BATCH,
        precision=mixed if task["mixed"] else "float32",
        optimiser="adamw" if task["adamw"] else "muon",
        deep_supervision=False,
    )
    scan = tuple(2 * size for size in patch) if task["augmented"] else patch
    batch = made_up_batch(config, sampler_of(config, [scan]), backend)
    trainer = Trainer(config, backend, None if task["augmented"] else unchanged)
    result = measure(lambda: trainer.step([batch], 1e-3), float, task["seconds"])
    peak = backend.peak_bytes() or 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    where = f"{backend.device.description}; {backend.name}, {config.settings.precision}"
    if not backend.device.is_gpu:
        result["operations"] = operations_per_patch(trainer.weights(), patch)
    return result | {"peak_gb": peak / 1e9, "parameters": trainer.parameters, "where": where}


if __name__ == "__main__":
    reuse_freed_memory()  # As `python -m train` does.
    print(json.dumps(run(json.loads(sys.argv[1]))))
