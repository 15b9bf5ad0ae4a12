"""Decides which structures become which labels, from the names in all cases and `--structures`."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import msgspec

from prep.findings import Finding, UsageError, first_few
from prep.limits import MAX_LABELS
from prep.sources.case import Case, Choice, Labels, ListingOptions, Pick, Source
from prep.sources.headers import Headers
from prep.sources.names import (
    names_found,
    number_conflicts,
    spelling_warnings,
    unlabelled_warnings,
    with_structures,
)
from prep.sources.spec import Entry, folded, matches

_NAMELESS = re.compile(r"label \d+|background")
_NEW_PLAN = "Pass --replan to derive a new plan; that rewrites every shard and keeps the folds."
# For each of an entry's patterns that a case has, the folded names that it matches.
_Matched = dict[str, tuple[str, ...]]


def with_labels(
    source: Source, spec: Sequence[Entry], headers: Headers, options: ListingOptions
) -> Source:
    """Each case gets its `choice`, unless the numbers in the masks are the labels as they stand."""
    declared = options.labels or source.description.labels
    cases, files_of = with_structures(source.cases, headers)
    source = source.with_cases(cases).described(labels=declared, spec=tuple(spec))
    named = [case for case in cases if case.structures is not None]
    if not spec and not named:
        return source
    if spec:
        entries, labels = _from_spec(
            spec, declared, len(named) == sum(bool(c.annotations) for c in cases)
        )
        _require_as_planned(labels.names, options)
        _require_matches(spec, cases, declared)
    elif chosen := _every_structure(cases, declared, options):
        entries, labels = chosen
    else:
        return source.described(names=names_found(named)).with_warnings(*number_conflicts(named))
    matched = [_match(case, entries, declared, is_spec=bool(spec)) for case in cases]
    # Names that no case has together are spellings. Those that one has together are parts.
    wholes = {v: {frozenset(own[v]) for own in matched if own} for v in entries}
    result = []
    for case, own in zip(cases, matched, strict=True):
        if own and case.annotations:
            lacks = [
                value
                for value, parts in own.items()
                if value != labels.ignore
                and not options.absent_is_negative
                and (not parts or any(parts.keys() < whole for whole in wholes[value]))
            ]
            case = _chosen(case, own, labels, lacks, files_of.get(case.id, {}), is_spec=bool(spec))
        elif case.annotations and not declared:
            cause = "the mask has numbers and no names, unlike the other cases' annotations"
            remedy = "Give both in --structures, as in liver=Liver+1."
            case = case.with_fault(
                Finding("mask-values", cause, remedy, case.label or "", rejects=True)
            )
        result.append(case)
    names = names_found([case for case in result if case.structures is not None])
    warnings = [*spelling_warnings(names), *unlabelled_warnings(result, labels)]
    if options.scoring and not (spec or declared or options.planned):
        taken = first_few(
            (f"{value} for {name}" for value, name in labels.names.items() if value), 12
        )
        cause = f"the predictions' values are taken as {taken}"
        warnings.append(
            Finding("mask-values", cause, "If not so, give their order in --structures.")
        )
    if not spec and (unused := [one.name for one in names if not one.label]):
        cause = f"structures that are no declared label count as background: {first_few(unused)}"
        warnings.append(Finding("not-listed", cause, "Choose the structures with --structures."))
    return source.with_cases(result).described(labels=labels, names=names).with_warnings(*warnings)


def _from_spec(
    spec: Sequence[Entry], declared: Labels | None, all_named: bool
) -> tuple[dict[int, Entry], Labels]:
    entries = dict(enumerate(spec, 1))
    if declared and declared.ignore and not all_named and "ignore" not in (n.label for n in spec):
        entries[len(spec) + 1] = Entry("ignore", (str(declared.ignore),))
    names = {0: "background"} | {value: entry.label for value, entry in entries.items()}
    ignore = next((value for value, name in names.items() if name == "ignore"), None)
    # Where no mask has numbers of its own, declared regions can only mean the new ones.
    return entries, Labels(names, declared.regions if declared and all_named else {}, ignore)


def _require_as_planned(names: Mapping[int, str], options: ListingOptions) -> None:
    planned = options.planned
    if planned and (
        names.keys() != planned.keys()
        or any(
            folded(name) != folded(names[value]) and not _NAMELESS.fullmatch(name)
            for value, name in planned.items()
        )
    ):
        given, standing = (first_few(list(one.values())[1:], 12) for one in (names, planned))
        raise UsageError(f"--structures gives {given}, but the plan has {standing}. {_NEW_PLAN}")


def _require_matches(spec: Sequence[Entry], cases: Sequence[Case], declared: Labels | None) -> None:
    """A number is checked once the masks have been read."""
    known = Counter(name for case in cases for name, _ in sorted(set(case.structures or ())))
    numbers = {number for case in cases for _, number in case.structures or ()} - {0}
    has_numbered = any(case.annotations and case.structures is None for case in cases)
    if has_numbered and declared:
        known.update(name for value, name in declared.names.items() if value)
    unmatched = [
        pattern
        for entry in spec
        for pattern in entry.patterns
        if not (pattern.isdecimal() and (has_numbered or int(pattern) in numbers))
        and not any(matches(name, pattern) for name in known)
    ]
    if unmatched:
        existing = first_few((name for name, _ in known.most_common()), 200)
        raise UsageError(
            f"--structures names {first_few(unmatched, 20)}, which no case has. "
            + (f"The cases have: {existing}." if known else "Give the masks' numbers: liver=1.")
        )


def _every_structure(
    cases: Sequence[Case], declared: Labels | None, options: ListingOptions
) -> tuple[dict[int, Entry], Labels] | None:
    """None if the files' own numbers must serve."""
    spelt, numbers = defaultdict[str, Counter[str]](Counter), defaultdict(set)
    for name, number in (one for case in cases for one in case.structures or ()):
        spelt[folded(name)][name] += 1
        numbers[folded(name)].add(number)
    if not spelt:
        raise UsageError("no annotation holds a structure. Check that they have closed contours.")
    own = {name: min(found) for name, found in numbers.items()}
    has_numbers = all(own.values())
    agree = has_numbers and sum(map(len, numbers.values())) == len(set(own.values())) == len(own)
    standing = declared.names if declared else options.planned
    values = {folded(name): value for value, name in standing.items() if value}
    # A segment under another name keeps its number, if no structure has that number's own name.
    unclaimed = {value for name, value in values.items() if name not in spelt}
    others = {
        n: own[n]
        for n in spelt.keys() - values.keys()
        if numbers[n] <= unclaimed and len(numbers[n]) == 1
    }
    if values.keys().isdisjoint(spelt):
        is_mixed = any(case.annotations and case.structures is None for case in cases)
        if (standing and has_numbers) or (agree and is_mixed):
            return None
        if standing:
            raise UsageError(
                f"the labels are {first_few(list(standing.values())[1:], 12)}, but the structures "
                f"are {first_few(sorted(spelt), 40)}. Match them with --structures."
            )
        values = own if agree else {name: n for n, name in enumerate(sorted(spelt), 1)}
    elif (
        not declared and (new := sorted(spelt.keys() - {*values, *others})) and not options.scoring
    ):
        raise UsageError(
            f"the plan lacks the structures {first_few(new, 20)}. Choose with --structures which "
            f"to use. Otherwise: {_NEW_PLAN}"
        )
    if len(values) >= MAX_LABELS:
        raise UsageError(
            f"the annotations name {len(values):,} structures, over the limit of {MAX_LABELS - 1}. "
            "Choose some with --structures; `python -m prep list` shows them."
        )
    names = {0: "background"} | {
        value: standing.get(value) or spelt[name].most_common(1)[0][0]
        for name, value in sorted(values.items(), key=lambda pair: pair[1])
    }
    entries = {
        value: Entry(name, (name, *sorted(one for one in others if others[one] == value)))
        for value, name in names.items()
        if value
    }
    return entries, declared or Labels(names, ignore=values.get("ignore"))


def _match(
    case: Case, entries: Mapping[int, Entry], declared: Labels | None, *, is_spec: bool
) -> dict[int, _Matched]:
    """Empty for a case that is left as it is. Only `--structures` has wildcards and numbers."""
    if case.structures is None and not (is_spec and case.annotations):
        return {}
    own = {folded(name) for name, _ in case.structures or ()}

    def names(pattern: str) -> tuple[str, ...]:
        if not is_spec:
            return (folded(pattern),) if folded(pattern) in own else ()
        number = int(pattern) if pattern.isdecimal() else None
        if case.structures is not None:
            found = [name for name in own if matches(name, pattern)]
            return tuple(
                sorted(found or {folded(n) for n, v in case.structures if v and v == number})
            )
        if number is not None:
            return (str(number),)
        known = declared.names.items() if declared else ()
        return tuple(str(value) for value, name in known if value and matches(name, pattern))

    return {
        value: {pattern: found for pattern in entry.patterns if (found := names(pattern))}
        for value, entry in entries.items()
    }


def _chosen(
    case: Case,
    matched: Mapping[int, _Matched],
    labels: Labels,
    lacks: Sequence[int],
    files_of: Mapping[str, list[str]],
    *,
    is_spec: bool,
) -> Case:
    picks = tuple(
        Pick(value, labels.names[value], tuple(sorted({n for own in parts.values() for n in own})))
        for value, parts in matched.items()
        if parts
    )
    file = case.annotations[0][1]
    choice = Choice(picks, tuple(lacks), case.structures is not None, smaller_wins=not is_spec)
    case = msgspec.structs.replace(case, choice=choice)
    if lacks and not picks:
        own = first_few((name for name, _ in case.structures or ()), 12) or "none at all"
        cause = f"the annotation has none of the chosen structures; it has {own}"
        remedy = "Add its spelling to --structures. If it is a true negative: --if-absent negative."
        return case.with_fault(Finding("no-structure", cause, remedy, file, rejects=True))
    for name in (name for pick in picks for name in pick.names):
        if len(holders := files_of.get(name, ())) > 1:
            cause = f"{len(holders)} annotations hold {name}, as from two raters or two versions"
            remedy = "Keep one of them in the CSV that `python -m prep list` writes."
            return case.with_fault(Finding("ambiguous-files", cause, remedy, file, rejects=True))
    return case
