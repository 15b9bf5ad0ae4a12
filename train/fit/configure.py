"""Makes a run's config: every choice settled, and a record of whom it is trained on."""

import logging
from collections.abc import Callable

from msgspec.structs import replace

from prep.core.findings import sizes_text
from prep.core.plan import merged_by_regions
from prep.core.version import release
from train.backend.interface import Backend
from train.backend.memory import is_out_of_memory
from train.config.covariates import Encoding, describe, settle_encoding, width_of
from train.config.fine_tuning import carry_over_note
from train.config.formats import MODEL_VERSION
from train.config.lineage import UNKNOWN, Overlap, inherited, overlap
from train.config.run_folder import RunConfig, read_config
from train.config.settings import Requested, Settled
from train.config.targets import targets_of
from train.config.trained_on import record_of
from train.data.batches import made_up_batch, sampler_of
from train.data.source import CaseSource
from train.fit.step import Trainer
from train.fit.timing import step_seconds
from train.recipe.anatomy import cases_to_survey, survey
from train.recipe.choices import Recipe
from train.score.dice import Scores

logger = logging.getLogger(__name__)


def new_config(
    supply: CaseSource,
    requested: Requested,
    backend: Backend,
    spent: Callable[[], float] = lambda: 0.0,
) -> RunConfig:
    """Settles and logs each choice. `spent` gives the seconds of the budget that are gone."""
    init = read_config(supply.storage, requested.init) if requested.init else None
    encoding: Encoding = ()
    if requested.covariates:
        encoding = settle_encoding(requested.covariates, *supply.covariates())
        logger.info(f"Covariates: {describe(encoding)}")

    plan = supply.plan
    records = supply.surveyed(cases_to_survey(supply.training_shapes))
    targets = targets_of(plan, requested.ignore_label, requested.regions)
    for merged in merged_by_regions(targets.labels, targets.regions):
        logger.warning(f"{merged}. Add a region that holds only one of the two.")
    anatomy = survey(records, targets, plan)

    def config_of(settings: Settled) -> RunConfig:
        surveyed = anatomy.summary(settings.spacing or plan.spacing_mm)
        return RunConfig(
            MODEL_VERSION,
            settings,
            requested,
            plan,
            supply.digest,
            encoding,
            surveyed,
            supply.partly_labelled,
            unlabelled_scans=supply.unlabelled_scans,
        )

    recipe = Recipe(
        requested,
        plan,
        backend.device,
        init,
        cases=supply.training_cases,
        to_label=supply.count_to_label(is_scribbled=anatomy.is_scribbled),
        anatomy=anatomy,
        covariates=width_of(encoding),
    )
    while (proposal := recipe.propose(spent())).needs_timing:
        started = spent()
        try:
            seconds = _time_step(supply, config_of(proposal.settings), backend)
        except Exception as error:
            if not (is_out_of_memory(error) and recipe.shrink(started)):
                raise
            logger.info("  out of memory")
        else:
            trial_seconds = spent() - started
            recipe.record_time(seconds, trial_seconds)
            logger.info(
                f"  {seconds:.3g} s a step, after {trial_seconds:.0f} s to compile and time it"
            )
    notes = (*proposal.notes, *([carry_over_note(targets, init.targets)] if init else ()))
    for note in notes:
        logger.info(note)
    return replace(config_of(proposal.settings), notes=notes, release=release())


def held_apart(supply: CaseSource, config: RunConfig) -> tuple[CaseSource, RunConfig, Overlap]:
    """Drops the held-out cases whose patients are trained on, and records those in the config.

    An iterable's record grows as it is read, so this is called again at each checkpoint.
    """
    split = supply.cohort()
    record = config.trained_on
    if record is None:
        record = inherited(supply.storage, config, split.manifest)
    shared = overlap(record, split)
    # With the patients' other scans, which can then be known without their patient's id.
    record |= record_of([split.fingerprints[id] for id in shared.seen])
    if manifest := split.manifest:
        if all(shard.fingerprints for shard in manifest.shards):
            record = record.apart_from(manifest.digest)
        else:
            record = record.with_gap(manifest.digest, config.settings.fold)
    # After a resume, an iterable has not given all its cases again.
    cases = max(len(split.training) - supply.unlabelled_scans, config.training_cases or 0)
    config = replace(config, trained_on=record, training_cases=cases)
    return supply.without(shared.left_out), config, shared


def with_left_out(scores: Scores, shared: Overlap) -> Scores:
    """Adds the cases that were left out, and why some may have been missed."""
    warnings = (*map(str, shared.doubts), *scores.warnings)
    return replace(scores, trained_on=shared.left_out, warnings=warnings)


def with_unknown_parent(scores: Scores, config: RunConfig) -> Scores:
    """Warns in a finished run's scores if nothing kept its parent's cases out of them."""
    if config.trained_on is not None or not config.settings.init:
        return scores
    return with_left_out(scores, Overlap(set(), (), UNKNOWN.doubts([])))


def _time_step(supply: CaseSource, config: RunConfig, backend: Backend) -> float:
    settings = config.settings
    size = f"{settings.batch_size} × {sizes_text(settings.patch)}"
    network = settings.own.function if settings.own else f"a {settings.architecture} network"
    logger.info(f"Timing {network} on {size}")
    batch = made_up_batch(config, sampler_of(config, supply.training_shapes), backend)
    return step_seconds(Trainer(config, backend), [batch] * settings.accumulate, backend.device)
