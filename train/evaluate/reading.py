"""How the numbers or names in a folder of predictions become the labels that are scored."""

import csv
import io
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from prep.findings import Finding, UsageError, first_few
from prep.sources.case import Case, Choice, Labels, Pick
from prep.sources.spec import Entry, folded, matches, read_spec
from prep.storage import Storage, read_text
from train.predict.tables import VOLUMES_FILE

_NAMELESS = re.compile(r"label \d+")


@dataclass(frozen=True)
class Reading:
    """`entries` has each label's patterns by its value. With no `numbers`, a numbered mask holds
    the labels' own values.
    """

    entries: Mapping[int, Entry] = field(default_factory=dict)
    numbers: Choice | None = None
    warnings: tuple[Finding, ...] = ()

    def choice(self, case: Case, names: Sequence[str]) -> Choice | None:
        """`names` are those of the file's structures. If they match, its numbers do not count."""
        spelt = {one.value: one.names for one in case.choice.picks} if case.choice else {}
        picks = []
        for value, entry in self.entries.items():
            own = (n for n in names if folded(n) in spelt.get(value, ()) or _is_named(n, entry))
            picks.append(Pick(value, entry.label, tuple(map(folded, own))))
        matched = {name for pick in picks for name in pick.names}
        # Beside a numbered truth, a few names that match may be chance.
        is_clear = all(pick.names for pick in picks) or matched == set(map(folded, names))
        if names and picks and (case.structures is not None or self.numbers or is_clear):
            return Choice(tuple(picks), by_name=True)
        return self.numbers


def reading_of(
    storage: Storage, folder: str, labels: Labels, spec: Sequence[Entry], given: str | None
) -> Reading:
    """`spec` is that of the truth, and `given` the text of `--predicted-structures`."""
    entries = {
        v: Entry(name, ()) for v, name in labels.names.items() if v not in (0, labels.ignore)
    }
    entries |= {v: entry for v, entry in enumerate(spec, 1) if v in entries}
    predicted = predicted_names(storage, folder)
    if given:
        return _as_given(read_spec(storage, given), entries, predicted)
    if not spec or not predicted:
        return Reading(entries)
    is_nameless = all(_NAMELESS.fullmatch(name) for value, name in predicted.items() if value)
    has_numbers = any(one.isdecimal() for entry in spec for one in entry.patterns)
    if is_nameless and not has_numbers and predicted.keys() - {0} == entries.keys():
        return Reading(entries)
    values = {folded(name): value for value, name in predicted.items() if value}
    is_of_spec = values.keys() == {folded(entry.label) for entry in entries.values()}

    def numbers_for(entry: Entry) -> list[int]:
        if is_of_spec:
            return [values[folded(entry.label)]]
        named = [value for name, value in values.items() if _is_named(name, entry)]
        listed = [n for n in _numbers_of(entry, {}) if n in values.values()]
        # A model that learnt the truth's own numbers needs the same entries as the truth.
        return [*named, *listed] if is_nameless or set(named) & set(listed) else named

    found = {value: numbers_for(entry) for value, entry in entries.items()}
    taken = {number for numbers in found.values() for number in numbers}
    unmatched = [value for value, numbers in found.items() if not numbers]
    if any(value in taken or value not in predicted for value in unmatched):
        lacking = first_few(entries[value].label for value in unmatched)
        raise UsageError(
            f"the model behind {folder} has {first_few(list(predicted.values())[1:], 12)}, and "
            f"nothing like {lacking}. Match them with --predicted-structures."
        )
    guessed = first_few(f"{predicted[value]} for {entries[value].label}" for value in unmatched)
    remedy = "If not so, match them with --predicted-structures."
    warning = Finding("mask-values", f"by their order, the predictions' {guessed} is taken", remedy)
    numbers = _choice(entries, found | {value: [value] for value in unmatched})
    return Reading(entries, numbers, (warning,) if unmatched else ())


def _as_given(
    spec: Sequence[Entry], labels: Mapping[int, Entry], predicted: Mapping[int, str]
) -> Reading:
    values = {folded(entry.label): value for value, entry in labels.items()}
    if {folded(entry.label) for entry in spec} != values.keys():
        truth = first_few((entry.label for entry in labels.values()), 20)
        raise UsageError(
            f"--predicted-structures gives {first_few((entry.label for entry in spec), 20)}, but "
            f"the truth has {truth or 'only numbers'}. Give both sides the same labels, the "
            "truth's with --structures."
        )
    entries = {values[folded(entry.label)]: entry for entry in spec}
    found = {value: _numbers_of(entry, predicted) for value, entry in entries.items()}
    return Reading(entries, _choice(entries, found))


def _is_named(name: str, entry: Entry) -> bool:
    return folded(name) == folded(entry.label) or any(matches(name, p) for p in entry.patterns)


def _numbers_of(entry: Entry, predicted: Mapping[int, str]) -> list[int]:
    named = [n for n, name in predicted.items() if any(matches(name, p) for p in entry.patterns)]
    return [*(int(one) for one in entry.patterns if one.isdecimal()), *named]


def _choice(entries: Mapping[int, Entry], numbers: Mapping[int, Sequence[int]]) -> Choice:
    return Choice(tuple(Pick(v, e.label, tuple(map(str, numbers[v]))) for v, e in entries.items()))


def predicted_names(storage: Storage, folder: str) -> dict[int, str]:
    """The model's labels, if `predict` wrote the folder."""
    path = os.path.join(folder, VOLUMES_FILE)
    if not storage.is_file(path):
        return {}
    rows = csv.DictReader(io.StringIO(read_text(storage, path), newline=""), restval="")
    names = {
        int(row["label"]): row.get("name", "") for row in rows if row.get("label", "").isdecimal()
    }
    return {0: "background", **dict(sorted(names.items()))} if names else {}
