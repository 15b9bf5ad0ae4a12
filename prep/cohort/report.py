"""Makes the page that a conversion or a check ends with."""

import base64
import csv
import io
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from markupsafe import escape
from nibabel import aff2axcodes

from prep.cohort.audit import ACCEPTABLE
from prep.cohort.choices import CaseSelection
from prep.cohort.decide import WITHDRAWN, Decision
from prep.cohort.packing import Member
from prep.cohort.patients import patient_groups
from prep.cohort.survey import CaseSummary
from prep.core.findings import Finding, sizes_text
from prep.core.pictures import colour
from prep.core.plan import Axes, Plan
from prep.core.text import FINDINGS_FILE, PAGE_FILE, csv_text, html_text
from prep.outputs import Outputs
from prep.sources.case import TEST, Description
from prep.sources.dataset_json import TRAIN_ONLY
from prep.voxels.line_up import grid_of

REPORT_FILE = PAGE_FILE
_BARS = 24
_ROWS_PER_KIND = 200
_THUMBNAILS, _PICTURES_PER_KIND = 96, 24


class _Bar(NamedTuple):
    height_percent: float
    text: str


class _Distribution(NamedTuple):
    name: str
    cases: int
    low: str
    median: str
    high: str
    bars: list[_Bar]


class _Thumbnail(NamedTuple):
    case: str
    flag: str
    caption: str
    jpeg_base64: str


def plan_rows(plan: Plan) -> list[tuple[str, str, str]]:
    """Lists each choice of the plan with its name, its value and its reason."""
    suggested, network = plan.suggested, plan.suggested.network
    values = {
        "axes": _axes_text(plan.axes or Axes()),
        "spacing": f"{sizes_text(plan.spacing_mm)} mm",
        **{f"channel {i}": f"{c.name}, {c.normalisation}" for i, c in enumerate(plan.channels)},
        "labels": ", ".join(f"{label.value} = {label.name}" for label in plan.labels),
        "patch": sizes_text(suggested.patch),
        "batch size": str(suggested.batch_size),
        "network": f"{len(network.strides)} stages from {network.filters} filters",
        "mirror axes": ", ".join("xyz"[axis] for axis in suggested.mirror_axes) or "none",
    }
    return [(name, value, plan.reasons.get(name, "")) for name, value in values.items()]


def render_report(
    decision: Decision,
    findings: Sequence[Finding],
    description: Description,
    thumbnail_of: Callable[[str], bytes],
    selection: CaseSelection,
    *,
    converted: bool,
) -> bytes:
    """Renders the page. `findings` come worst first, and `thumbnail_of` takes a case's id."""

    @cache
    def picture(case: str) -> str:
        return base64.b64encode(thumbnail_of(case)).decode()

    oddness = decision.audit.oddness
    members, plan = decision.members, decision.plan
    kinds = defaultdict(list)
    for finding in findings:
        kinds[finding.rejects, finding.code].append(finding)
    warned = {finding.case for finding in findings if finding.code in ACCEPTABLE}
    context: dict[str, object] = {
        "converted": converted,
        "description": description,
        "usable": len(members),
        "rejected": len({finding.case for finding in findings if finding.rejects}),
        "warnings": sum(not finding.rejects for finding in findings),
        "kinds": [sorted(kind, key=lambda f: -oddness.get(f.case, 0)) for kind in kinds.values()],
        "picture": picture,
        "pictures_per_kind": _PICTURES_PER_KIND,
        "acceptable": ACCEPTABLE,
        "typical": min(
            (m.id for m in members if m.id not in warned),
            key=lambda id: oddness.get(id, 0),
            default=None,
        ),
        "odd": len(decision.audit.odd),
        "selection": selection,
        "rows_per_kind": _ROWS_PER_KIND,
        "findings_file": FINDINGS_FILE,
        "plan": plan,
        "legend": [],
        "unlabelled": 0,
    }
    if plan is not None and (scans := decision.unlabelled):
        held = ([TEST] if TEST in folds else folds for folds in decision.withheld.values())
        ties = Counter(fold for folds in held for fold in folds)
        # Those with warnings come first, and then a few from all over the list.
        flagged = [m for m in scans if m.id in warned][: _PICTURES_PER_KIND // 2]
        spread = [m for m in scans[:: len(scans) // _PICTURES_PER_KIND + 1] if m.id not in warned]
        context |= {
            "unlabelled": len(scans),
            "of_test_patients": ties[TEST],
            "usable_in": [len(scans) - ties[TEST] - ties[f] for f in range(decision.fold_count)],
            "plan_rows": plan_rows(plan),
            "scans": _thumbnails((flagged + spread)[:_PICTURES_PER_KIND], findings, {}, picture),
        }
    if plan is not None and members:
        summaries = [m.surveyed.summary for m in members if m.surveyed.summary is not None]
        context |= {
            "sections": _distributions(summaries, plan),
            "legend": [(label.name, colour(label.value)) for label in plan.labels[1:]],
            "folds": _fold_balance(members, summaries, decision.fold_count),
            "plan_rows": plan_rows(plan),
            "thumbnails": _thumbnails(members, findings, oddness, picture),
        }
    return html_text("prep.templates", "report.html.jinja", context)


def forget_withdrawn(outputs: Outputs, data: str) -> None:
    """Takes withdrawn cases' ids out of the last report, unless the user has edited it."""
    table, page = (os.path.join(data, name) for name in (FINDINGS_FILE, REPORT_FILE))
    if not outputs.owns(table):
        return
    content = outputs.storage.read(table).decode("utf-8-sig")
    rows = list(csv.reader(io.StringIO(content, newline="")))
    column = rows[0].index("cause")
    for row in rows:
        start, words, ids = row[column].partition(f" of {WITHDRAWN}: ")
        if ids and row[column - 1] == "absent":
            old = row[column]
            row[column] = start + words.rstrip(": ")
            if outputs.owns(page):
                text = outputs.storage.read(page).decode()
                outputs.write(page, text.replace(escape(old), escape(row[column])).encode())
            outputs.write(table, csv_text(rows))


def _axes_text(axes: Axes) -> str:
    grid = grid_of(axes)
    codes = "".join(aff2axcodes(grid.affine))
    return f"{codes}, tilted by {grid.obliquity_degrees:.0f}°" if grid.obliquity_degrees else codes


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def _distribution(name: str, values: Sequence[float]) -> _Distribution:
    if not values:
        return _Distribution(name, 0, "", "", "", [])
    low, median, high = np.percentile(values, [0, 50, 100])
    bars = []
    if _number(low) != _number(high):
        whole = all(float(value).is_integer() for value in values) and high - low < _BARS
        counts, edges = np.histogram(values, np.arange(low, high + 2) if whole else _BARS)
        for count, start, stop in zip(counts, edges, edges[1:], strict=False):
            span = _number(start) if whole else f"{_number(start)} to {_number(stop)}"
            # One case among thousands must still show.
            bars.append(
                _Bar(max(6, 100 * count / counts.max()) if count else 0, f"{span}: {count:,}")
            )
    return _Distribution(name, len(values), _number(low), _number(median), _number(high), bars)


def _distributions(summaries: list[CaseSummary], plan: Plan) -> dict[str, list[_Distribution]]:
    volumes = defaultdict(list)
    for summary in summaries:
        for label in summary.labels:
            volumes[label.value].append(label.voxels * summary.voxel_ml)
    axes = list(enumerate("xyz"))
    percentiles = {"low": "0.5th percentile", "median": "median", "high": "99.5th percentile"}
    return {
        "Shapes, in the plan's axis order": [
            *(_distribution(f"{name} voxels", [s.shape[a] for s in summaries]) for a, name in axes),
            *(
                _distribution(f"{name} voxels, cropped", [s.cropped_shape[a] for s in summaries])
                for a, name in axes
            ),
        ],
        "Spacings": [
            *(
                _distribution(f"{name}, mm", [s.spacing_mm[a] for s in summaries])
                for a, name in axes
            ),
            _distribution(
                "tilt from the world's axes, °", [s.obliquity_degrees for s in summaries]
            ),
        ],
        "Intensities of each case": [
            _distribution(
                f"{channel.name}, {title}",
                [getattr(s.intensities[index], field) for s in summaries],
            )
            for index, channel in enumerate(plan.channels)
            for field, title in percentiles.items()
        ],
        "Label volumes": [
            _distribution(f"{label.name}, ml", volumes[label.value]) for label in plan.labels[1:]
        ],
    }


def _fold_balance(
    members: list[Member], summaries: list[CaseSummary], count: int
) -> list[dict[str, object]]:
    folds: dict[int, list[tuple[Member, CaseSummary]]] = {fold: [] for fold in range(count)}
    for member, summary in zip(members, summaries, strict=True):
        folds.setdefault(member.fold, []).append((member, summary))
    groups, _ = patient_groups([member.surveyed for member in members])
    patient = {id: group[0] for group in groups for id in group}
    return [
        {
            "name": {TRAIN_ONLY: "training only", TEST: "test"}.get(fold, fold),
            "cases": len(inside),
            "patients": len({patient[member.id] for member, _ in inside}),
            "negative": sum(not summary.labels for _, summary in inside),
            "with_label": Counter(label.value for _, summary in inside for label in summary.labels),
        }
        for fold, inside in folds.items()
    ]


def _thumbnails(
    members: list[Member],
    findings: Sequence[Finding],
    oddness: Mapping[str, float],
    picture: Callable[[str], str],
) -> list[_Thumbnail]:
    # A warning that most cases share says nothing about which to look at.
    frequency = Counter(finding.code for finding in findings)
    warned = {f.case: f.code for f in reversed(findings) if frequency[f.code] <= _THUMBNAILS // 4}
    ranked = sorted(
        ((member, member.surveyed.summary) for member in members if member.surveyed.summary),
        key=lambda row: (row[0].id not in warned, -oddness.get(row[0].id, 0)),
    )
    return [
        _Thumbnail(
            member.id,
            warned.get(member.id, ""),
            f"{sizes_text(summary.shape)} at {sizes_text(summary.spacing_mm)} mm",
            picture(member.id),
        )
        for member, summary in ranked[:_THUMBNAILS]
    ]
