"""`python -m train predict`: a mask for each scan of a source."""

import os
from collections import Counter
from typing import TYPE_CHECKING

import msgspec
import nibabel
import numpy as np

from prep.console import print_findings, progress_bar
from prep.findings import BadCase, Finding, UsageError, counted, some
from prep.planning.fit import unlike_plan
from prep.planning.intensities import intensities_of
from prep.scans.files import unreadable
from prep.scans.load import faults_as_bad_case, open_case
from prep.scans.write import mask_file_name, mask_image, save
from prep.sources.case import Case, ListingOptions, Source
from prep.sources.listing import list_source
from prep.storage import Storage
from prep.voxels.preprocess import check_channels, preprocess
from train.run_folder import RunConfig, read_config, read_weights
from train.startup import load_tensorflow

if TYPE_CHECKING:
    from train.predict.predictor import Predictor


def predict_source(
    run: str, source: str, output: str, options: ListingOptions, *, align: bool, mirror: bool
) -> int:
    """Writes `output/<id>.nii.gz` for each usable scan, and returns the number rejected."""
    storage = Storage()
    config, weights = read_config(storage, run), read_weights(storage, run)
    listing = msgspec.structs.replace(
        options, output=os.path.abspath(output), predict_channels=len(config.plan.channels)
    )
    listed = list_source(storage, source, listing)
    print_findings([one for one in listed.description.warnings if one.code == "not-listed"])
    cases = _in_model_order(listed, config)
    _check_outputs(cases, output)
    os.makedirs(output, exist_ok=True)

    # Only now, so that a mistake above is told without waiting for TensorFlow.
    load_tensorflow()
    from train.device import find_device
    from train.predict.predictor import Predictor

    device = find_device()
    print(
        f"Found {counted(len(cases), 'scan')}. Device: {device.description}; precision: "
        f"{device.auto_precision}.",
        flush=True,
    )
    predictor = Predictor(config, device, mirror=mirror)
    predictor.load(weights)
    findings: list[Finding] = []
    with progress_bar("Predicting", len(cases)) as bar:
        for case in cases:
            found = [case.fault] if case.fault else []
            try:
                if not found:
                    mask = _predict(case, predictor, align, found)
                    save(storage, os.path.join(output, mask_file_name(case.id)), mask)
            except BadCase as error:
                found.append(error.finding)
            findings += [finding.of_case(case.id) for finding in found]
            bar.update()
    print_findings(findings, most_warnings=len(findings))
    rejected = sum(finding.rejects for finding in findings)
    print(f"Wrote {counted(len(cases) - rejected, 'mask')} to {output}; {rejected:,} rejected.")
    return rejected


def _predict(
    case: Case, predictor: "Predictor", align: bool, findings: list[Finding]
) -> nibabel.Nifti1Image:
    plan, values = predictor.config.plan, predictor.config.targets.values
    try:
        with faults_as_bad_case(case.images[0]):
            opened = open_case(case.images, align=align)
            check_channels(opened.channels, plan)
            loaded = opened.load()
    except PermissionError as error:
        raise unreadable(error) from None
    intensities = [intensities_of(channel) for channel in loaded.channels]
    findings += [*loaded.warnings, *unlike_plan(loaded.grid.spacing_mm, intensities, plan)]
    classes = predictor.classes(preprocess(loaded, plan).image, loaded.grid, loaded.box)
    return mask_image(np.array(values, np.min_scalar_type(max(values)))[classes], opened.first)


def _in_model_order(source: Source, config: RunConfig) -> list[Case]:
    """Named channels are matched by name: swapped ones would give a plausible, wrong mask."""
    given = [name.lower() for name in source.description.channel_names]
    wanted = [channel.name.lower() for channel in config.plan.channels]
    if len(given) != len(wanted) or given == wanted or len(wanted) == 1:
        return list(source.cases)
    if sorted(given) != sorted(wanted) or any(len(case.images) == 1 for case in source.cases):
        cause = (
            f"the channels {some(given, 12)} are taken in that order for the model's "
            f"{some(wanted, 12)}"
        )
        print_findings([Finding("channel-names", cause, "Check that they match.")])
        return list(source.cases)
    order = [given.index(name) for name in wanted]
    return [
        case if case.fault else Case(case.id, tuple(case.images[i] for i in order))
        for case in source.cases
    ]


def _check_outputs(cases: list[Case], output: str) -> None:
    paths = [os.path.realpath(os.path.join(output, mask_file_name(case.id))) for case in cases]
    if twice := [path for path, count in Counter(paths).items() if count > 1]:
        raise UsageError(f"two cases would both be written to {twice[0]}. Rename one.")
    inputs = {
        os.path.realpath(path) for case in cases for path in (*case.images, case.label) if path
    }
    if overwritten := inputs.intersection(paths):
        raise UsageError(
            f"a mask would overwrite the input {min(overwritten)}. Use another --output."
        )
