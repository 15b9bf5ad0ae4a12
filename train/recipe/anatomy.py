"""Surveys some training masks: where the structures lie, and how much detail they need.

It reads the records, so it works on any data set that is converted already. No held-out mask has a
say.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from prep.cohort.outliers import range_of
from prep.core.grid import Shape, Spacing, as_spacing, bounding_box
from prep.core.plan import Plan
from prep.core.resample import Scale, apply_weights, coarse_axis, linear_weights
from prep.dataset.record import Record
from prep.voxels.components import locate
from train.config.levels import Levels, ScanLevels, scan_levels, usual_levels
from train.config.run_folder import LabelFacts, MaskSurvey, Place
from train.config.targets import UNLABELLED, Targets
from train.recipe.scribbles import are_strokes, marked_pieces

# As many cases as hold these voxels are read, within these bounds.
_VOXELS, _FEWEST_CASES, _MOST_CASES = 10**8, 12, 64
# A round trip is made with blocks of the masks, so that its cost does not grow with the scans.
_BLOCK_SIDE, _BLOCKS, _FEWEST_BLOCKS = 48, 40, 2
_BLOCK_RIM = 4
# A component of so few voxels, beside one that is so much larger, is a slip of the hand.
_SPECK_VOXELS, _SPECK_SHARE = 10, 0.02
# A few cases can show that an organ is one piece, but none that a tumour always is. Organs are
# known by their volumes, which vary little.
_CASES_FOR_ORGAN, _ORGAN_VOLUME_RATIO, _ONE_PIECE_SHARE = 8, 4, 0.9
# A piece with this share of its label's largest was drawn on purpose. A stray piece is at most the
# second share of the smallest such one.
_MEANT_SHARE, _STRAY_SHARE = 0.05, 0.5
# The share of cases that makes a rule, and how far from a box's middle is near, in its own widths.
_STEADY, _NEAR = 0.85, 0.75
# Beyond the middle of the masks, so much is still usual: in the logarithm of a volume, and in the
# share of the scan on each axis.
_LEAST_MARGINS = (0.4, 0.1, 0.1, 0.1)
# However much the volumes vary, none is usual that lies beyond them all by this factor.
_FAR_VOLUME = 1.5
# So few masks show organs only if every label is steady, and lies within this share of the scan.
_FEWEST_FOR_ORGAN, _ORGAN_SHIFT = 3, 0.25
# Scribbles leave this share of a scan ignored. So many such masks are looked at for strokes.
_LEAST_IGNORED, _CASES_FOR_STROKES = 0.5, 8


class LabelInCase(NamedTuple):
    """The measurements of one label in one case."""

    voxels: int
    pieces: int
    # In voxels: its centre from left to right, and about its first and its last corner.
    x: float
    corners: np.ndarray
    # From 0 to 1 across the scan.
    centre: np.ndarray
    # Of the smallest piece that was drawn on purpose.
    smallest_voxels: int


@dataclass(frozen=True)
class Anatomy:
    """What the surveyed masks showed. Labels are keyed by value."""

    cases: int
    stored_mm: Spacing
    # The median spacing of the scans as they came.
    scanned_mm: Spacing
    # The size of a box that holds all structures in nine cases of ten.
    region_mm: Spacing
    ignored_share: float
    # By label, and then by the case's number.
    measured: dict[int, dict[int, LabelInCase]]
    # 1 for the label, 0 for all others, and UNLABELLED.
    blocks: dict[int, list[np.ndarray]]
    # Voxels × channels, from all cases.
    intensities: dict[int, np.ndarray]
    levels: tuple[Levels | None, ...] = ()
    is_scribbled: bool = False
    _trips: dict[Spacing, dict[int, list[float]]] = field(default_factory=dict)

    @property
    def voxel_ml(self) -> float:
        return math.prod(self.stored_mm) / 1000

    def round_trips(self, spacing_mm: Spacing) -> dict[int, list[float]]:
        """Measures the Dice of each block of each label, once taken to that spacing and back."""
        if spacing_mm not in self._trips:
            # A finer grid loses nothing.
            scale = Scale(self.stored_mm, as_spacing(np.maximum(spacing_mm, self.stored_mm)))
            self._trips[spacing_mm] = {
                value: [_round_trip(block, scale) for block in blocks]
                for value, blocks in self.blocks.items()
            }
        return self._trips[spacing_mm]

    def ceilings(self, spacing_mm: Spacing) -> dict[int, float]:
        """Estimates, for each label, the best Dice that a network at that spacing can reach."""
        return {value: float(np.mean(dice)) for value, dice in self.round_trips(spacing_mm).items()}

    def stray_ml(self) -> dict[int, float]:
        """Gives each organ the volume under which a second piece is like none in the masks."""
        limits = {}
        for value, by_case in sorted(self.measured.items()):
            cases = by_case.values()
            if self._is_organ(cases, len(cases), _ORGAN_VOLUME_RATIO):
                smallest_ml = self.voxel_ml * min(case.smallest_voxels for case in cases)
                limits[value] = float(f"{_STRAY_SHARE * smallest_ml:.2g}")
        return limits

    @cached_property
    def is_anchored(self) -> bool:
        """Tells whether all labels lie by structures that each scan has, in a steady number.

        Then finding those rules out the rest. Finding one lesion says nothing about the next.
        """
        steady = [
            cases
            for cases in self.measured.values()
            if max(Counter(label.pieces for label in cases.values()).values())
            >= _STEADY * self.cases
        ]

        def holds(case: int) -> bool:
            anchors = [cases[case].corners for cases in steady if case in cases]
            if not anchors:
                return False
            first, last = np.min(anchors, axis=(0, 1)), np.max(anchors, axis=(0, 1))
            corners = np.array(
                [cases[case].corners for cases in self.measured.values() if case in cases]
            )
            return bool((np.abs(corners - (first + last) / 2) <= _NEAR * (last - first + 1)).all())

        return sum(map(holds, range(self.cases))) >= _STEADY * self.cases

    def summary(self, spacing_mm: Spacing) -> MaskSurvey:
        """Returns what a run at that spacing keeps of the survey in its config.json."""
        labels = {
            value: LabelFacts(len(self.measured[value]), round(ceiling, 3), *self._usual(value))
            for value, ceiling in sorted(self.ceilings(spacing_mm).items())
        }
        return MaskSurvey(
            self.cases, self.region_mm, labels, self.levels, self._organs(), self.is_scribbled
        )

    def _is_organ(self, cases: Collection[LabelInCase], among: int, volume_ratio: float) -> bool:
        """Tells whether a label is one piece in nearly all of `among` masks, of a like volume."""
        fewest = _FEWEST_FOR_ORGAN if self._all_keep_their_place else _CASES_FOR_ORGAN
        small, large = np.percentile([case.voxels for case in cases], [10, 90])
        single = sum(case.pieces <= 1 for case in cases)
        is_one_piece = single >= max(fewest, _ONE_PIECE_SHARE * among)
        return bool(is_one_piece and large <= volume_ratio * small)

    @cached_property
    def _all_keep_their_place(self) -> bool:
        """Tells whether several labels are each one piece, at about one place, in every mask."""
        return len(self.measured) > 1 and all(
            sum(case.pieces <= 1 for case in cases.values()) == self.cases
            and np.ptp([case.centre for case in cases.values()], axis=0).max() <= _ORGAN_SHIFT
            for cases in self.measured.values()
        )

    def _organs(self) -> tuple[int, ...]:
        """Finds the labels that nearly every mask holds in one piece, of a like size."""
        # A heart's chamber or a bladder varies more than a clean-up may rely on.
        return tuple(
            value
            for value, by_case in sorted(self.measured.items())
            if self._is_organ(by_case.values(), self.cases, 2 * _ORGAN_VOLUME_RATIO)
        )

    def _usual(self, value: int) -> tuple[tuple[float, float] | None, tuple[Place, Place] | None]:
        """Returns the usual bounds of a label's volume and of its centre."""
        cases = self.measured[value].values()
        table = np.array([(math.log(case.voxels * self.voxel_ml), *case.centre) for case in cases])
        ranges = [usual for usual in map(range_of, table.T) if usual]
        if not ranges or self.is_scribbled:
            return None, None
        margins = np.maximum([usual.width for usual in ranges], _LEAST_MARGINS)
        low, high = np.transpose([(usual.low, usual.high) for usual in ranges])
        low, high = low - margins, high + margins
        far = math.log(_FAR_VOLUME * (1 + 4 / len(table)))
        low[0] = max(low[0], table[:, 0].min() - far)
        high[0] = min(high[0], table[:, 0].max() + far)
        least, most = (float(f"{math.exp(bound[0]):.3g}") for bound in (low, high))
        return (least, most), (as_spacing(low[1:].round(3)), as_spacing(high[1:].round(3)))


def cases_to_survey(shapes: Sequence[Shape]) -> int:
    """Chooses how many cases to read, which is fewer if they are large."""
    usual = np.mean([math.prod(shape) for shape in shapes])
    return int(np.clip(_VOXELS // usual, _FEWEST_CASES, _MOST_CASES))


def survey(records: Iterable[Record], targets: Targets, plan: Plan) -> Anatomy:
    """Measures the structures and the intensities in these records."""
    stored_mm = plan.spacing_mm
    levels: list[list[ScanLevels | None]] = [[] for _ in plan.channels]
    measured: dict[int, dict[int, LabelInCase]] = defaultdict(dict)
    blocks: dict[int, list[np.ndarray]] = defaultdict(list)
    intensities = defaultdict(list)
    extents, scanned, ignored = [], [], []
    strokes: list[bool] = []
    most_blocks = max(_FEWEST_BLOCKS, _BLOCKS // (len(targets.labels) - 1))
    for case, record in enumerate(records):
        label = structures = record.label
        if targets.ignore_label is not None:
            label = targets.class_table[label]
            structures = label * (label != UNLABELLED)
            ignored.append(np.mean(label == UNLABELLED))
            if ignored[-1] > _LEAST_IGNORED and len(strokes) < _CASES_FOR_STROKES:
                strokes.append(are_strokes(label != UNLABELLED))
        scanned.append(record.source_grid.spacing_mm)
        labelled = record.image[structures > 0]
        for index, channel in enumerate(plan.channels):
            levels[index].append(scan_levels(record.image[..., index], channel, labelled[:, index]))
        located = locate(structures)
        if not located.places:
            continue
        extents.append(located.region[1] - located.region[0])
        random = np.random.default_rng(case)
        unknown = targets.unknown_in(record.unlabelled_classes)
        for number, places in located.places.items():
            if number in unknown:  # Only a part of it was drawn.
                continue
            value = targets.values[number]
            sizes = located.component_voxels[number]
            if strokes and all(strokes) and ignored[-1] > _LEAST_IGNORED:
                sizes = marked_pieces(places, stored_mm, max(scanned[-1]))
            pieces = int((sizes > min(_SPECK_VOXELS, _SPECK_SHARE * sizes.max())).sum())
            measured[value][case] = LabelInCase(
                int(sizes.sum()),
                pieces,
                places[:, 0].mean(),
                np.percentile(places, [0, 100], axis=0),
                (places.mean(axis=0) + 0.5) / label.shape,
                int(sizes[sizes >= _MEANT_SHARE * sizes.max()].min()),
            )
            intensities[value].append(record.image[tuple(places.T)])
            if len(blocks[value]) < most_blocks:
                blocks[value].append(_block(label, number, random.choice(places).tolist()))
    region = np.percentile(extents, 90, axis=0) if extents else np.zeros(3)
    return Anatomy(
        len(scanned),
        stored_mm,
        as_spacing(np.median(scanned, axis=0).round(4)),
        as_spacing((region * stored_mm).round(1)),
        float(np.mean(ignored or 0)),
        dict(measured),
        dict(blocks),
        {value: np.concatenate(rows, dtype=np.float32) for value, rows in intensities.items()},
        tuple(map(usual_levels, levels)),
        is_scribbled=bool(np.mean(ignored or 0) > _LEAST_IGNORED and all(strokes)),
    )


def _block(label: np.ndarray, number: int, place: Sequence[int]) -> np.ndarray:
    """Cuts a block around a place on a class, which is 1 there where other classes are 0."""
    half = _BLOCK_SIDE // 2
    part = label[tuple(slice(max(0, middle - half), middle + half) for middle in place)]
    box = bounding_box(part == number) or ()
    part = part[
        tuple(slice(max(0, side.start - _BLOCK_RIM), side.stop + _BLOCK_RIM) for side in box)
    ]
    return np.where(part == UNLABELLED, part, part == number)


def _round_trip(block: np.ndarray, scale: Scale) -> float:
    coarser = scale.classes(block, UNLABELLED)
    if coarser is block:
        return 1.0
    weights = linear_weights(coarser.shape, block.shape, coarse_axis(*scale))
    signs = (coarser == 1).astype(np.float32) - (coarser == 0)
    back = (apply_weights(signs.T, dict(enumerate(weights[::-1]))) > 0).T
    truth = block == 1
    return float(2 * (back & truth).sum() / (truth.sum() + (back & (block != UNLABELLED)).sum()))
