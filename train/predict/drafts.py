"""`voxshard suggest`: writes the list of scans to label, with a model's drafts of their masks."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from prep.core.findings import BadCase, Finding, UsageError, counted, first_few
from prep.core.logs import log_findings
from prep.core.machine import cache_folder
from prep.core.manifest import read_manifest
from prep.core.receipts import Receipt, write_receipt
from prep.core.storage import Storage, absolute, require_local
from prep.core.text import csv_text
from prep.dataset.shard import find_record
from prep.io.drafts import SUGGESTED_FILE, is_draft, marked_as_draft
from prep.io.nifti import mask_file_name
from prep.io.scan import SeriesRef
from prep.outputs import Outputs, locked, named_results
from prep.sources.case import Case, locations_of
from prep.sources.fetch import fetched
from prep.sources.headers import Headers
from prep.sources.new_masks import draft_note, find_masks
from prep.sources.spec import folded, is_nameless
from prep.sources.unlabelled import original_cases
from train.config.covariates import require_columns
from train.data.dataset import Data
from train.predict.ensemble import Ensemble, open_ensemble
from train.predict.inputs import NetworkInput, load_input, record_input
from train.predict.runtime import RunOptions, start_predictor
from train.predict.segmentation import ENDINGS, NIFTI, RTSTRUCT, Segmentation
from train.predict.segmenter import Segmenter
from train.predict.sidecars import labels_path, write_labels
from train.predict.suggest import suggest

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Drafter:
    """Segments unlabelled cases from their own scans, or from their records if those are gone."""

    data: Data
    segmenter: Segmenter
    originals: Mapping[str, Case]

    def segment(self, id: str) -> Segmentation:
        """Segments the case with that id. Raises `BadCase` if that fails."""
        shard = next(shard for shard in self.data.manifest.unlabelled if id in shard.cases)
        return self.segmenter.segment(self._input(id), shard.covariates.get(id, {}))

    def _input(self, id: str) -> NetworkInput:
        data, plan = self.data, self.segmenter.ensemble.plan
        if id not in self.originals:
            if data.plan.voxel_settings != plan.voxel_settings:
                cause = "its scan is not found, and its record has another plan than the model"
                raise BadCase("missing-file", cause, "Name the scans with --unlabelled.")
            return record_input(find_record(data.storage, data.path, data.manifest, id))
        with fetched(data.storage, self.originals[id]) as (case, relocated):
            try:
                # Conversion has let it through, so channels on two grids were meant to be aligned.
                source = load_input(case.images, plan, align=True, registrations=case.registrations)
            except BadCase as error:
                error.finding = relocated(error.finding)
                raise
        # A PET may have been read in other units, which changes its fingerprint.
        is_comparable = source.fingerprints and not any(c.units for c in plan.channels)
        if is_comparable and set(source.fingerprints).isdisjoint(data.fingerprints[id]):
            cause = "its scan has changed since it was converted"
            raise BadCase("missing-file", cause, "Run the conversion again.")
        return source


def write_suggestions(
    path: str,
    models: Sequence[str],
    count: int,
    folder: str,
    running: RunOptions,
    *,
    formats: Sequence[str] = (),
    moved_to: str | None = None,
    overwrite: bool = False,
) -> None:
    """Writes `suggested.csv` into `folder`, and with a model a draft for each of its cases.

    A case that has a mask there already counts as labelled, so no correction is ever in the way.
    """
    require_local(folder)
    storage, folder = Storage(), absolute(folder)
    data = _open_unlabelled(storage, path)
    outputs = Outputs(storage, "suggest", overwrite, named_results(storage, path))
    table = os.path.join(folder, SUGGESTED_FILE)
    outputs.claim([table, labels_path(folder)] if models else [table])
    ensemble = open_ensemble(storage, models) if models else None
    if ensemble:
        _require_fit(data, ensemble)
    originals = _originals(data, moved_to, folder)
    drafter = None
    if ensemble:
        segmenter = Segmenter.of(ensemble, partial(start_predictor, ensemble, running))
        drafter = Drafter(data, segmenter, originals)
    with locked(storage, folder):
        ids = [id for shard in data.manifest.unlabelled for id in shard.cases]
        cases = [originals.get(id, Case(id, ())) for id in ids]
        done = find_masks(Headers(storage, (), cache_folder()), folder, cases).by_case
        review = (lambda id: drafter.segment(id).review) if drafter else None
        picks = suggest(data, count, review, done)
        if not picks:
            raise UsageError(
                f"none of the {counted(len(ids), 'unlabelled scan')} of {path} can be suggested: "
                f"each is a test patient's, has a mask in {folder}, or is named above."
            )
        rows: list[Sequence[object]] = [("case", "reason", "expected_dice", "scan", "draft")]
        kept = {table, labels_path(folder)}
        for id, reason, dice in picks:
            names = _write_draft(outputs, folder, id, drafter, formats) if drafter else []
            kept.update(os.path.join(folder, name) for name in names)
            scan = _file_to_open(originals[id]) if id in originals else ""
            rows.append((id, reason, dice and round(dice, 4), scan, "; ".join(names)))
            logger.info(f"  {id}: open {scan or 'its scan'}" + "".join(f", {n}" for n in names))
        if ensemble:
            write_labels(outputs, folder, ensemble.targets)
        outputs.write(table, csv_text(rows))
        outputs.discard(path for path in outputs.own_files(folder) if path not in kept)
    if done:
        logger.info(f"Taken as labelled, for their masks in {folder}: {first_few(done)}.")
    if len(picks) < count:
        logger.warning(f"Only {counted(len(picks), 'patient')} can be suggested.")
    task = "Correct and save each model-labelled draft" if models else "Save each mask there"
    logger.info(
        f"Suggested {counted(len(picks), 'scan')} in {table}. {task}, under its case's name, "
        f"and then run the conversion again with --masks {folder}"
    )


def _open_unlabelled(storage: Storage, path: str) -> Data:
    """Opens DATA, which unlike one to train on need not have a labelled case."""
    manifest = read_manifest(storage, path)
    if manifest.plan is None or not manifest.unlabelled:
        raise UsageError(
            f"{path} has no unlabelled scan to choose from. Convert some with --unlabelled SOURCE."
        )
    return Data(path, manifest, manifest.plan, storage)


def _require_fit(data: Data, ensemble: Ensemble) -> None:
    """Refuses a model that would mistake the channels, or whose drafts would have other labels."""
    ours, theirs = ([c.name.lower() for c in plan.channels] for plan in (data.plan, ensemble.plan))
    if len(ours) != len(theirs) or (ours != theirs and sorted(ours) == sorted(theirs)):
        raise UsageError(
            f"{data.path} has the channels {first_few(ours, 12)}, but the model takes "
            f"{first_few(theirs, 12)}. Convert the scans with those, in that order."
        )
    wanted, drawn = data.plan.labels, ensemble.targets.stored
    are_alike = len(wanted) == len(drawn) and all(
        a.value == b.value
        and (folded(a.name) == folded(b.name) or is_nameless(a.name) or is_nameless(b.name))
        for a, b in zip(wanted[1:], drawn[1:], strict=True)
    )
    if data.manifest.shards and not are_alike:
        texts = [first_few((f"{x.value} {x.name}" for x in xs[1:]), 12) for xs in (wanted, drawn)]
        raise UsageError(
            f"{data.path} has the labels {texts[0]}, but the model's drafts would have {texts[1]}. "
            "Train on this data first, with --init to start from that model."
        )
    require_columns(ensemble.configs[0].encoding, data.manifest.columns, "Convert with them.")


def _originals(data: Data, moved_to: str | None, folder: str) -> Mapping[str, Case]:
    """Finds the scans again, and refuses a `folder` in which they would be taken for masks."""
    try:
        originals = original_cases(data.storage, data.manifest, moved_to)
    except UsageError as error:
        if moved_to:
            raise
        logger.warning(f"The list names no files, and drafts are NIfTI, as {error}")
        return {}
    inside = os.path.join(os.path.realpath(folder), "")
    places = (os.path.split(place) for case in originals.values() for place in locations_of(case))
    # The scan's own name is not resolved, as a link to it would be lost too.
    if any(f"{os.path.realpath(parent)}/{name}/".startswith(inside) for parent, name in places):
        raise UsageError(f"{folder} holds the unlabelled scans. Give the masks another --output.")
    return originals


def _write_draft(
    outputs: Outputs, folder: str, id: str, drafter: Drafter, formats: Sequence[str]
) -> list[str]:
    """Writes a case's draft in those formats that its scan allows, and returns the files' names."""
    result = drafter.segment(id)
    is_dicom = result.source.scan and result.source.scan.frames
    contents = {}
    for format in formats or ([NIFTI, RTSTRUCT] if is_dicom else [NIFTI]):
        try:
            contents[format] = result.encode(format)
        except (BadCase, UsageError):
            cause = f"its scan allows no {format}, so the draft is NIfTI"
            log_findings([Finding("draft", cause, "Correct it in 3D Slicer.", case=id)])
            contents[NIFTI] = result.encode(NIFTI)
    names = [mask_file_name(id, ENDINGS[format]) for format in contents]
    paths = [os.path.join(folder, name) for name in names]
    outputs.claim(paths, accept=partial(is_draft, outputs.storage))
    write_receipt(outputs.storage, draft_note(folder, id), Receipt(outputs.command, ()))
    for path, content in zip(paths, contents.values(), strict=True):
        outputs.write(path, marked_as_draft(content))
    return names


def _file_to_open(case: Case) -> str:
    """Names the first channel, on whose grid a mask lies. A slice stands for a shared folder."""
    image = case.images[0]
    return image.paths[0] if isinstance(image, SeriesRef) else image
