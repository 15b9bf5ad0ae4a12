"""Matches the values and names in a folder of predictions to the labels that are scored."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from prep.core.findings import Finding, UsageError, first_few
from prep.core.storage import Storage
from prep.sources.case import Annotations, Case, Choice, Labels, Pick, Structures, whole_mask
from prep.sources.dataset_json import read_labels_file
from prep.sources.spec import Entry, folded, is_nameless, plain_key
from train.predict.sidecars import LABELS_FILE, read_labels

_MATCH_THEM = "match them with --predicted-structures"
# By the truth's value, the values that stand for it in the predictions.
_Matched = dict[int, list[int]]


@dataclass(frozen=True)
class LabelMapping:
    """How the masks of one folder of predictions become the truth's labels."""

    # Each label's patterns, by its value.
    entries: Mapping[int, Entry] = field(default_factory=dict)
    # With None, a numbered mask holds the labels' own values, but for those in `renumbered`.
    numbers: Choice | None = None
    warnings: tuple[Finding, ...] = ()
    renumbered: Mapping[int, int] = field(default_factory=dict)
    # False if the user has mapped the values, or the model is known to have several labels.
    may_be_binary: bool = False

    def choice(self, case: Case, structures: Structures, *, has_only_names: bool) -> Choice | None:
        """Chooses among a prediction's `structures`. Where names match, numbers do not count."""
        in_truth = {pick.value: pick.names for pick in case.choice.picks} if case.choice else {}
        numbers = {folded(name): number for name, number in structures}
        names = {
            value: [n for n in numbers if n in in_truth.get(value, ()) or entry.matches(n)]
            or [n for n in numbers if plain_key(n) == plain_key(entry.label)]
            for value, entry in self.entries.items()
        }
        matched = set().union(*names.values())
        goes_by_name = has_only_names or case.structures is not None or self.numbers is not None
        if not (numbers and names and (goes_by_name or matched)):
            return self.numbers
        if not goes_by_name:
            # Beside a numbered truth, a structure under another name keeps its number.
            for name in numbers.keys() - matched:
                if names.get(numbers[name]) == []:
                    names[numbers[name]].append(name)
        picks = (Pick(value, self.entries[value].label, tuple(names[value])) for value in names)
        # Structures that overlap are painted as the truth's are.
        as_truth = case.choice if case.choice and case.choice.by_name else None
        smaller_wins = as_truth.smaller_wins if as_truth else has_only_names
        return Choice(tuple(picks), by_name=True, smaller_wins=smaller_wins)


def labels_beside(storage: Storage, folder: str) -> Labels | None:
    """Reads the `labels.json` that `predict` writes, or the `dataset.json` that nnU-Net does."""
    if ours := read_labels(storage, folder):
        return Labels(ours.labels, ours.regions)
    paths = [os.path.join(folder, name) for name in (LABELS_FILE, "dataset.json")]
    parent, name = os.path.split(os.path.abspath(folder))
    if name in ("labelsTr", "labelsTs", "gt_segmentations"):
        paths.append(os.path.join(parent, "dataset.json"))
    elif name == "validation" and os.path.basename(parent).startswith("fold_"):
        paths.append(os.path.join(os.path.dirname(parent), "dataset.json"))
    for path in filter(storage.is_file, paths):
        with suppress(UsageError):  # Any program may write a file of that name.
            return read_labels_file(storage, path)
    return None


def label_mapping(
    source: str,
    labels: Labels,
    predicted: Labels | None,
    spec: Sequence[Entry] = (),
    predicted_spec: Sequence[Entry] = (),
) -> LabelMapping:
    """Maps the masks of `source`, whose own labels are `predicted` if known, to the true `labels`.

    `spec` comes from `--structures`, and `predicted_spec` from `--predicted-structures`.
    """
    truth, names = foreground(labels), foreground(predicted)
    entries = {value: Entry(name, ()) for value, name in truth.items()}
    entries |= {value: entry for value, entry in enumerate(spec, 1) if value in entries}
    if predicted_spec:
        return _by_predicted_spec(predicted_spec, truth, entries, names)
    unchanged = LabelMapping(entries, may_be_binary=len(names) < 2)
    if not (predicted and entries):
        return unchanged
    matched = _by_spec(entries, names) if spec else _by_name(labels, predicted)
    lacking = [truth[value] for value, numbers in matched.items() if not numbers]
    if spec and lacking and names.keys() <= set().union(*matched.values()):
        raise _nothing_like(lacking, names, source)
    matched, warnings = _with_the_rest(matched, truth, names, source)
    if matched == {value: [value] for value in names}:
        return replace(unchanged, warnings=warnings)
    # The folder may also hold its masks in a format that has the model's names.
    for value, numbers in matched.items():
        model_names = (names[number] for number in numbers if number in names)
        entries[value] = Entry(entries[value].label, (*entries[value].patterns, *model_names))
    return LabelMapping(entries, _choice(entries, matched), warnings)


def lacking_labels(source: str, truth: Labels, predicted: Labels) -> list[int]:
    """Lists the true labels that a model has not learnt, and refuses one that has learnt none.

    Two labels of one value are the same if either has no name, or if no names match at all.
    """
    matched, names = _by_name(truth, predicted), foreground(predicted)
    if len(matched) == len(names) == 1:
        return []
    taken = set().union(*matched.values())

    def keeps_its_value(value: int) -> bool:
        if value not in names or value in taken:
            return False
        return not taken or is_nameless(names[value]) or is_nameless(truth.names[value])

    lacking = [value for value in matched if not (matched[value] or keeps_its_value(value))]
    if lacking and len(lacking) == len(matched):
        raise _nothing_like([truth.names[value] for value in lacking], names, source)
    return lacking


def matched_files(
    source: str, masks: Sequence[Annotations], cases: Sequence[Case], mapping: LabelMapping
) -> tuple[list[Annotations], list[Finding]]:
    """Keeps, where each structure has a file, those that become a label. Warns of labels with none.

    If every case has one file of one name that is no label's, as `output` is, that is its mask.
    """
    names = sorted({name for mask in masks for name, _ in mask if name})
    if not names:
        return list(masks), []
    kept, found = [], set[int]()
    for mask, case in zip(masks, cases, strict=True):
        structures = tuple((name, 0) for name, _ in mask if name)
        choice = mapping.choice(case, structures, has_only_names=True)
        picks = choice.picks if choice and choice.by_name else ()
        found.update(pick.value for pick in picks if pick.names)
        wanted = {name for pick in picks for name in pick.names}
        # With no such file, the case is still predicted: as empty.
        kept.append(tuple(part for part in mask if folded(part[0]) in wanted) or mask[:1])
    if not found and len(names) == 1:
        cause = f"{names[0]} is no label's name, so each file of that name is read as a whole mask"
        warning = Finding("mask-values", cause, f"If it is one structure, {_MATCH_THEM}.", source)
        return [whole_mask(mask[0][1]) if mask else () for mask in masks], [warning]
    if not found:
        true_labels = first_few((entry.label for entry in mapping.entries.values()), 12)
        raise UsageError(
            f"{source} has a file for each of {first_few(names, 12)}, but the truth has "
            f"{true_labels or 'only numbers'}. Name the truth's labels with --labels, or "
            f"{_MATCH_THEM}, as in 1={names[0]}."
        )
    lacking = [entry.label for value, entry in mapping.entries.items() if value not in found]
    cause = f"no case has a file for {first_few(lacking)}, which counts as missed"
    remedy = f"If only the names differ, {_MATCH_THEM}."
    return kept, [Finding("mask-values", cause, remedy, source)] if lacking else []


def maps_values(predicted_spec: Sequence[Entry]) -> bool:
    """Tells whether `--predicted-structures` gives the truth's labels by value, as in `4=3`."""
    return bool(predicted_spec) and all(entry.label.isdecimal() for entry in predicted_spec)


def foreground(labels: Labels | None) -> dict[int, str]:
    """Returns the names by value, without the background and the ignore label."""
    if labels is None:
        return {}
    return {value: name for value, name in labels.names.items() if value not in (0, labels.ignore)}


def _by_name(truth: Labels, predicted: Labels) -> _Matched:
    """Matches labels by name. Letter case and separators count only where several would fit.

    Nameless labels are matched by the regions that hold them, or else by their values.
    """

    def key(labels: Labels, value: int) -> object:
        if not is_nameless(labels.names[value]):
            return plain_key(labels.names[value])
        return {
            plain_key(name) for name in labels.regions if value in labels.regions[name]
        } or value

    def numbers_for(value: int) -> list[int]:
        alike = [n for n in foreground(predicted) if key(predicted, n) == key(truth, value)]
        exact = [n for n in alike if predicted.names[n] == truth.names[value]] or alike
        return [value] if value in exact else exact

    return {value: numbers_for(value) for value in foreground(truth)}


def _by_spec(entries: Mapping[int, Entry], predicted: Mapping[int, str]) -> _Matched:
    has_no_names = all(map(is_nameless, predicted.values()))
    has_numbers = any(text.isdecimal() for entry in entries.values() for text in entry.patterns)
    if has_no_names and not has_numbers and predicted.keys() == entries.keys():
        return {value: [value] for value in entries}
    values = {folded(name): value for value, name in predicted.items()}
    if values.keys() == {folded(entry.label) for entry in entries.values()}:
        return {value: [values[folded(entry.label)]] for value, entry in entries.items()}

    def numbers_for(entry: Entry) -> list[int]:
        named = [value for name, value in values.items() if entry.matches(name)]
        listed = [number for number in entry.values_in({}) if number in predicted]
        # A model that learnt the truth's own numbers needs the same entries as the truth.
        return sorted({*named, *listed}) if has_no_names or set(named) & set(listed) else named

    return {value: numbers_for(entry) for value, entry in entries.items()}


def _by_predicted_spec(
    spec: Sequence[Entry],
    truth: Mapping[int, str],
    true_entries: Mapping[int, Entry],
    predicted: Mapping[int, str],
) -> LabelMapping:
    """Follows `--predicted-structures`, which gives the truth's labels by value or by name."""
    labels = [entry.label for entry in spec]
    if maps_values(spec) and not set(labels) <= set(truth.values()):
        moved = {n: int(entry.label) for entry in spec for n in entry.values_in(predicted)}
        named = {int(e.label): e for e in spec if not all(map(str.isdecimal, e.patterns))}
        return LabelMapping({**true_entries, **named}, renumbered=moved)
    values = {folded(entry.label): value for value, entry in true_entries.items()}
    if set(map(folded, labels)) != values.keys():
        true_labels = first_few((entry.label for entry in true_entries.values()), 20)
        raise UsageError(
            f"--predicted-structures gives {first_few(labels, 20)}, but the truth has "
            f"{true_labels or 'only numbers'}. Give both sides the same labels, the truth's with "
            "--structures, or map the truth's values to the predictions', as in 4=3."
        )
    entries = {values[folded(entry.label)]: entry for entry in spec}
    matched = {value: entry.values_in(predicted) for value, entry in entries.items()}
    return LabelMapping(entries, _choice(entries, matched))


def _with_the_rest(
    matched: _Matched, truth: Mapping[int, str], predicted: Mapping[int, str], source: str
) -> tuple[_Matched, tuple[Finding, ...]]:
    """Settles the labels that no name has matched, or refuses if that would be a blind guess.

    A single label left on each side is taken for the same. Several go by their values, unless the
    matched ones show that the two sides count differently.
    """
    taken = set().union(*matched.values())
    left = [value for value, numbers in matched.items() if not numbers]
    spare = [number for number in predicted if number not in taken]
    if not left:
        return matched, ()
    if not spare:
        lacking = first_few(truth[value] for value in left)
        cause = f"the model has nothing like {lacking}, which counts as missed"
        return matched, (Finding("mask-values", cause, "Choose with --structures.", source),)
    counts_alike = all(numbers == [value] for value, numbers in matched.items() if numbers)
    if len(left) == len(spare) == 1 and (left == spare or not taken or not counts_alike):
        guessed = {left[0]: spare[0]}
    elif counts_alike:
        guessed = {value: value for value in left}
    else:
        raise _nothing_like([truth[value] for value in left], predicted, source)
    matched = matched | {value: [number] for value, number in guessed.items()}
    guesses = [
        f"{predicted.get(number, 'nothing')} for {truth[value]}"
        for value, number in guessed.items()
        if number != value
        or not (is_nameless(truth[value]) or is_nameless(predicted.get(value, "")))
    ]
    if not guesses:
        return matched, ()
    cause = f"the names differ, and the predictions' {first_few(guesses, 12)} is taken"
    return matched, (Finding("mask-values", cause, f"If not so, {_MATCH_THEM}.", source),)


def _nothing_like(lacking: Sequence[str], predicted: Mapping[int, str], source: str) -> UsageError:
    return UsageError(
        f"the model behind {source} has {first_few(predicted.values(), 12)}, and nothing like "
        f"{first_few(lacking)}. In evaluate, {_MATCH_THEM}."
    )


def _choice(entries: Mapping[int, Entry], matched: _Matched) -> Choice:
    picks = (
        Pick(value, entry.label, tuple(map(str, matched[value])))
        for value, entry in entries.items()
    )
    return Choice(tuple(picks))
