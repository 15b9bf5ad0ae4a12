"""Carries the user's earlier choices of cases and folds over to the ids that the cases have now."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypeVar

import msgspec

from prep.core.findings import Finding, UsageError, first_few
from prep.core.formats import predates_fingerprints
from prep.core.manifest import NO_MASK, TEST, Manifest, Shard
from prep.core.plan import Plan
from prep.sources.case import Case, Description
from prep.sources.dataset_json import Splits
from prep.sources.safe_names import is_full_name, is_safe

T = TypeVar("T")


class CaseSelection(msgspec.Struct, frozen=True):
    """The ids that `--accept` and `--exclude` have named."""

    accepted: frozenset[str] = frozenset()
    excluded: frozenset[str] = frozenset()

    def after(self, last: Manifest | None) -> "CaseSelection":
        """Adds what the last conversion was told, unless this one says otherwise."""
        if last is None:
            return self
        return CaseSelection(
            self.accepted.union(last.accepted) - self.excluded,
            self.excluded.union(last.excluded) - self.accepted,
        )

    def require_among(self, ids: Collection[str]) -> None:
        """Raises UsageError if it names a case that is not among `ids`."""
        if unknown := sorted((self.accepted | self.excluded).difference(ids)):
            raise UsageError(
                f"--accept or --exclude names {first_few(unknown)}, but the cases are "
                f"{first_few(ids, 3)}. Use the report's ids, and none that SOURCE no longer has."
            )


class EarlierChoices(msgspec.Struct, frozen=True):
    """What was settled before this job, by the user or by the last conversion."""

    plan: Plan | None = None
    manifest: Manifest | None = None
    splits: Splits | None = None
    selection: CaseSelection = CaseSelection()
    warnings: tuple[Finding, ...] = ()
    # The plan of a data set that has had only unlabelled scans.
    provisional: Plan | None = None
    test_fraction: float | None = None
    stratify: str = ""

    def standing_folds(self, cases: Iterable[Case]) -> dict[str, set[int]]:
        """Returns for each labelled case the fold that it is given, or else had, if any."""
        before = self.manifest.folds_by_case if self.manifest else {}
        splits = self.splits.folds if self.splits else {}
        folds = {}
        for case in (case for case in cases if case.fold != NO_MASK):
            given = TEST if case.fold == TEST else splits.get(case.id, case.fold)
            fold = before.get(case.id) if given is None else given
            folds[case.id] = set() if fold is None else {fold}
        return folds


def selection_of(accept: str | Sequence[str], exclude: str | Sequence[str]) -> CaseSelection:
    """Makes a selection from the two options, which may not name the same case."""
    selection = CaseSelection(
        *(frozenset([ids] if isinstance(ids, str) else ids) for ids in (accept, exclude))
    )
    if both := selection.accepted & selection.excluded:
        raise UsageError(f"{first_few(sorted(both))} cannot be both accepted and excluded.")
    return selection


def selection_with_current_ids(selection: CaseSelection, description: Description) -> CaseSelection:
    """Translates a selection to the current ids. A folder's name stands for all cases in it."""
    accepted, excluded = (
        frozenset(_current_ids(ids, description))
        for ids in (selection.accepted, selection.excluded)
    )
    return CaseSelection(accepted - excluded, excluded)


def splits_with_current_ids(splits: Splits, description: Description) -> Splits:
    """Translates given folds to the current ids."""
    return Splits(splits.count, _by_current_id(splits.folds, description))


def manifest_with_current_ids(last: Manifest, description: Description) -> Manifest:
    """Translates the last manifest to the current ids. `fingerprints` keeps the stored ones."""

    def renamed(shards: Iterable[Shard]) -> tuple[Shard, ...]:
        return tuple(
            msgspec.structs.replace(shard, cases=tuple(_current_ids(shard.cases, description)))
            for shard in shards
        )

    former = description.former_ids
    return msgspec.structs.replace(
        last,
        shards=renamed(last.shards),
        test_shards=renamed(last.test_shards),
        unlabelled=renamed(last.unlabelled),
        rejected=tuple(
            msgspec.structs.replace(rejected, case=id)
            for rejected in last.rejected
            for id in _current_ids([rejected.case], description)
        ),
        # A scan that has since come into an accepted folder has been looked at by nobody.
        accepted=tuple(
            _current_ids((n for n in last.accepted if not former.get(n, ())[1:]), description)
        ),
        excluded=_by_current_id(last.excluded, description),
    )


def may_identify(last: Manifest | None, description: Description) -> bool:
    """Tells whether the shards and surveys from before may hold what is now left out.

    `last` is from `manifest_with_current_ids`. Without one, they are what a job left unfinished.
    """
    return (
        last is None
        or not set(last.columns) <= set(description.columns)
        or any(predates_fingerprints(shard.fingerprints, shard.cases) for shard in last.all_shards)
    )


def shown_id(id: str, description: Description) -> str:
    """Masks an id that no case has now, if it may be the name of a patient's folder."""
    is_hidden = not is_safe(id) if description.former_ids else is_full_name(id)
    return "*" if is_hidden else id


def _current_ids(ids: Iterable[str], description: Description) -> list[str]:
    return [now for id in ids for now in description.former_ids.get(id, (id,))]


def _by_current_id(by_id: Mapping[str, T], description: Description) -> dict[str, T]:
    """Translates the keys. What is said of a case itself wins over what is said of its folder."""
    by_folder = {
        now: value for id, value in by_id.items() for now in _current_ids([id], description)
    }
    return by_folder | {id: value for id, value in by_id.items() if id in by_folder}
