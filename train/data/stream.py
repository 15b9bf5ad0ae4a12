"""Feeds training from a Python iterable of cases.

The iterable is read in the training loop's own thread, never inside `tf.data`. So its exceptions
arrive as they were raised, a database connection stays in its thread, and no batch can be frozen
into a graph.
"""

import copy
import hashlib
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from queue import Queue
from typing import Any

import numpy as np

from prep.cohort.intensities import HistogramKey, merge
from prep.cohort.planning import derive_plan
from prep.cohort.survey import SurveySettings, survey_loaded
from prep.cohort.unlike import unlike_loaded
from prep.core.findings import BadCase, Finding, UsageError, counted, sizes_text
from prep.core.grid import Shape, as_shape
from prep.core.plan import Plan
from prep.core.secret import own_secret
from prep.core.storage import Storage
from prep.core.threads import map_in_background
from prep.dataset.record import Record, make_record
from prep.io.identity import voxel_fingerprints
from prep.io.nifti import scan_of_image
from prep.sources.arrays import ArrayCase, checked_case, covariate_texts, nifti_of
from prep.sources.case import Case, Description
from prep.sources.patients import codes_of
from prep.voxels.load import LoadedCase, open_case
from train.backend.interface import Backend
from train.config.covariates import Row, covariate_warnings, encode
from train.config.lineage import CaseSplit
from train.config.run_folder import RunConfig
from train.config.trained_on import LOCAL, Fingerprints
from train.data.pool import Pool, RefillSchedule
from train.data.sampler import Volume, volume_of
from train.data.source import CaseToLabel
from train.model.shapes import ShapeError

logger = logging.getLogger(__name__)

Cases = Iterable[Any] | Callable[[], Iterable[Any]]
# Patches are drawn from so many of the latest cases.
_MIXED_CASES = 16
_MOST_WARNINGS = 5


@dataclass(frozen=True)
class Element:
    """Holds one case of an iterable, with its position in its pass."""

    position: int
    case: ArrayCase

    @property
    def channels(self) -> int:
        """Counts the image's channels."""
        return self.case.image.shape[3] if self.case.image.ndim == 4 else 1

    @property
    def covariates(self) -> dict[str, str]:
        """Returns the covariates as text, as a record holds them."""
        return covariate_texts(self.case.covariates)

    def error(self, cause: str) -> ShapeError:
        """Makes an error that names this element."""
        return ShapeError(f"element {self.position} (case {self.case.case}): {cause}")

    def record(self, plan: Plan) -> tuple[Record, list[Finding]]:
        """Preprocesses the case as conversion would, and returns it with its warnings."""
        name = str(self.case.case)
        with self.named_faults():
            loaded = self.load(len(plan.channels), plan.label_values)
            findings = [*loaded.warnings, *unlike_loaded(loaded, plan)]
            case = Case(name, (), covariates=self.covariates)
            return make_record(case, 0, loaded, plan), findings

    def load(self, channels: int, labels: Sequence[int] | None) -> LoadedCase:
        """Checks the arrays, and puts them on one grid as files would be."""
        if self.channels != channels:
            raise self.error(
                f"the channel axis has size {self.channels} in the image but {channels} in the "
                "plan, or in the first element. Give every case the same channels, last."
            )
        image, label = (
            scan_of_image(nifti_of(voxels, self.case.affine), name)
            for name, voxels in (("its image", self.case.image), ("its label", self.case.label))
        )
        return open_case([image], label, pads=False).load(labels)

    @contextmanager
    def named_faults(self) -> Iterator[None]:
        """Turns a bad case into an error that names this element."""
        try:
            yield
        except BadCase as error:
            raise self.error(str(error).replace("--labels", "labels=")) from None


def element_of(position: int, item: Any) -> Element:
    """Makes an element of what an iterable gave, and checks its shapes."""
    element = Element(position, checked_case(item, position))
    image, label = element.case.image.shape, element.case.label.shape
    if len(image) not in (3, 4):
        raise element.error(
            f"the image is {sizes_text(image)}, with {len(image)} axes, but it needs X × Y × Z, "
            "with or without a channel axis after them. Give one case at a time, not a batch."
        )
    if len(label) != 3 and label[3:] != (1,):
        raise element.error(
            f"the label is {sizes_text(label)}, with {len(label)} axes, but it needs 3, X × Y × "
            "Z. Give one number for each voxel, not one-hot."
        )
    for axis, ours, theirs in zip("XYZ", label, image, strict=False):
        if ours != theirs:
            first = image[1:] == label[:3]
            raise element.error(
                f"the {axis} axis has size {ours} in the label but {theirs} in the image. "
                + ("Move the channels last." if first else "Give both on one grid.")
            )
    return element


def plan_from(elements: Sequence[Element], description: Description) -> Plan:
    """Surveys the elements, and derives a plan from them as conversion would."""
    labels = tuple(description.labels.names) if description.labels else None
    ignore = description.labels.ignore if description.labels else None
    summaries = []
    totals: dict[HistogramKey, np.ndarray] = {}
    for element in elements:
        with element.named_faults():
            loaded = element.load(elements[0].channels, labels)
        survey = survey_loaded(loaded, SurveySettings(declares_ct=True, ignore=ignore))
        assert survey.summary is not None
        summaries.append(survey.summary)
        for key, histogram in survey.histograms:
            merge(totals, {key: histogram.occupied})
    return derive_plan(summaries, totals, description)


def fingerprints_of_array(case: ArrayCase) -> Fingerprints:
    """Returns the fingerprints of a case's voxels and of its patient."""
    channels = np.moveaxis(case.image.reshape(*case.image.shape[:3], -1), 3, 0)
    fingerprints = voxel_fingerprints(list(channels))
    if case.patient is None:
        return fingerprints
    return (*fingerprints, *codes_of(own_secret(), str(case.patient)), f"{LOCAL}{case.patient}")


def cohort_of_arrays(
    training: Iterable[Fingerprints], held_out: Mapping[str, Fingerprints]
) -> CaseSplit:
    """Makes a cohort. The training cases are numbered, as their ids need not be distinct."""
    numbered = {f"\0{number}": fingerprints for number, fingerprints in enumerate(training)}
    return CaseSplit({**numbered, **held_out}, list(numbered), list(held_out))


def passes(cases: Cases) -> Generator[Element, None, None]:
    """Yields pass after pass, for as long as the source can start again."""
    while True:
        iterator = iter(cases if isinstance(cases, Iterable) else cases())
        count = 0
        try:
            for count, item in enumerate(iterator, 1):
                yield element_of(count - 1, item)
        finally:
            if isinstance(iterator, Generator):
                iterator.close()
        if not count or is_read_once(cases):
            return


def is_read_once(cases: Cases) -> bool:
    """Tells whether the source is a generator or a queue, which cannot start again."""
    return isinstance(getattr(cases, "reader", cases), Iterator | Queue)


class Stream:
    """Implements `CaseSource`. `first` are the elements read to plan, and `rest` follow them."""

    partly_labelled = False

    def __init__(
        self,
        storage: Storage,
        plan: Plan,
        first: Sequence[Element],
        rest: Iterator[Element],
        held_out: Sequence[Element],
        training_cases: int,
        patches_per_case: int,
    ) -> None:
        self.storage = storage
        self.plan = plan
        self.training_cases = training_cases
        self.digest = hashlib.sha256(plan.voxel_settings).hexdigest()[:32]
        self._rest = rest
        self._patches_per_case = patches_per_case
        self._warned = Counter[str]()
        self._trained = {fingerprints_of_array(element.case) for element in first}
        self._held_out_fingerprints = {
            str(element.case.case): fingerprints_of_array(element.case) for element in held_out
        }
        self._first, self._held_out = (list(map(self._record, part)) for part in (first, held_out))
        self.training_shapes: list[Shape] = [as_shape(case.label.shape) for case in self._first]

    @property
    def held_out_shapes(self) -> list[Shape]:
        return [as_shape(record.label.shape) for record in self._held_out]

    @property
    def unlabelled_scans(self) -> int:
        return 0

    def describe(self) -> str:
        every = self._patches_per_case
        held_out = len(self._held_out)
        return f"Cases: a new one for every {every} patches; {held_out:,} held out"

    def cohort(self) -> CaseSplit:
        return cohort_of_arrays(self._trained.copy(), self._held_out_fingerprints)

    def without(self, held_out: Collection[str]) -> "Stream":
        stream = copy.copy(self)  # Both add to one set of the cases that were read.
        stream._held_out = [record for record in self._held_out if record.case_id not in held_out]
        return stream

    def held_out(self) -> list[Record]:
        return self._held_out

    def covariates(self) -> tuple[Mapping[str, Row], Mapping[str, Row]]:
        first, held_out = (
            {case.case_id: case.covariates for case in part}
            for part in (self._first, self._held_out)
        )
        return first, held_out

    def monitored(self) -> list[Record]:
        return self._held_out or self._first

    def surveyed(self, count: int) -> list[Record]:
        return list({case.case_id: case for case in self._first}.values())[:count]

    def pool(self, config: RunConfig, window: Shape, backend: Backend) -> Pool:
        settings = config.settings
        refill = RefillSchedule(_MIXED_CASES, 0, self._patches_per_case, settings.pool_mb * 10**6)
        # An iterable cannot be skipped through, so a resumed run reads it from its start.
        return Pool(lambda _: self._volumes(config, window), refill, settings.seed)

    def count_to_label(self, *, is_scribbled: bool) -> int:
        return 0  # An iterable may not be readable a second time.

    def to_label(self, config: RunConfig, backend: Backend, first: int) -> Iterator[CaseToLabel]:
        return iter(())

    def _volumes(self, config: RunConfig, window: Shape) -> Iterator[Volume]:
        def later(element: Element) -> Record:
            with element.named_faults():
                self._warn(covariate_warnings(config.encoding, element.covariates), element)
            self._trained.add(fingerprints_of_array(element.case))
            return self._record(element)

        count = 0
        for record in itertools.chain(self._first, map_in_background(later, self._rest)):
            count += 1
            yield volume_of(record, encode(config.encoding, record.covariates), config, window)
        raise UsageError(
            f"the cases ran out after {counted(count, 'case')}, before training's end. "
            "Give a list, or a function that starts them again; or fewer steps, or more "
            "patches_per_case."
        )

    def _record(self, element: Element) -> Record:
        record, findings = element.record(self.plan)
        self._warn(findings, element)
        return record

    def _warn(self, findings: Iterable[Finding], element: Element) -> None:
        for finding in findings:
            self._warned[finding.code] += 1
            count = self._warned[finding.code]
            if count <= _MOST_WARNINGS:
                last = " No more of this kind are shown." if count == _MOST_WARNINGS else ""
                logger.warning("%s%s", finding.of_case(str(element.case.case)), last)
