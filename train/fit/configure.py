"""The config of a new run: its covariates' encoding, and every choice settled."""

import sys
from collections.abc import Callable

from msgspec.structs import replace

from prep.findings import sizes_text
from prep.plan import merged_by_regions
from train.backend.interface import Backend
from train.backend.memory import is_out_of_memory
from train.backend.step import Trainer
from train.config.covariates import Encoding, describe, settle_encoding
from train.config.run_folder import FORMAT_VERSION, RunConfig, read_config
from train.config.settings import Requested, Settled
from train.config.targets import targets_of
from train.inputs.batches import made_up_batch, sampler_of
from train.inputs.supply import Supply
from train.sizing.anatomy import cases_to_survey, survey
from train.sizing.choices import Timer, settle
from train.sizing.timing import step_seconds


def new_config(
    supply: Supply, requested: Requested, backend: Backend, spent: Callable[[], float] = lambda: 0.0
) -> RunConfig:
    """`spent` gives the seconds of the budget that are gone. It prints each choice."""
    init = read_config(supply.storage, requested.init) if requested.init else None
    encoding: Encoding = ()
    if requested.covariates:
        encoding = settle_encoding(requested.covariates, *supply.covariates())
        print(f"Covariates: {describe(encoding)}")

    plan, records = supply.plan, supply.surveyed(cases_to_survey(supply.training_shapes))
    targets = targets_of(plan, requested.ignore_label, requested.regions)
    for merged in merged_by_regions(targets.labels, targets.regions):
        print(f"warning: {merged}. Add a region that holds only one of the two.", file=sys.stderr)
    anatomy = survey(records, targets, plan.spacing_mm)

    def config_of(settings: Settled) -> RunConfig:
        surveyed = anatomy.summary(settings.spacing or plan.spacing_mm)
        return RunConfig(
            FORMAT_VERSION,
            settings,
            requested,
            plan,
            supply.digest,
            encoding,
            surveyed,
            supply.partly_labelled,
        )

    def time_step(settings: Settled) -> float:
        config, started = config_of(settings), spent()
        size = f"{settings.batch_size} × {sizes_text(settings.patch)}"
        print(f"Timing a {settings.architecture} network on {size}: ", end="", flush=True)
        try:
            batch = made_up_batch(config, sampler_of(config, supply.training_shapes), backend)
            seconds = step_seconds(
                Trainer(config, backend), [batch] * settings.accumulate, backend.device
            )
        except BaseException as error:
            print("out of memory" if is_out_of_memory(error) else "stopped", flush=True)
            raise
        print(f"{seconds:.3g} s a step, after {spent() - started:.0f} s to compile and time it")
        return seconds

    settings, notes = settle(
        requested,
        supply.plan,
        backend.device,
        init,
        cases=supply.training_cases,
        anatomy=anatomy,
        timer=Timer(spent, time_step),
    )
    print(*notes, sep="\n", flush=True)
    return replace(config_of(settings), notes=tuple(notes))
