"""Compares a data set with its last conversion, and remembers the patients who have left it."""

from collections.abc import Collection, Sequence

import msgspec

from prep.cohort.choices import shown_id
from prep.core.findings import first_few
from prep.core.manifest import NO_MASK, Manifest, Shard
from prep.sources.case import Description


class ChangedCases(msgspec.Struct, frozen=True):
    """The ids of the cases that differ from the last conversion's."""

    added: tuple[str, ...] = ()
    # Their image or mask has other voxels.
    corrected: tuple[str, ...] = ()
    newly_labelled: tuple[str, ...] = ()
    # They are withdrawn, excluded or rejected, or have lost their mask.
    removed: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "; ".join(
            f"{len(ids):,} {name.replace('_', ' ')} ({first_few(ids)})"
            for name, ids in msgspec.structs.asdict(self).items()
            if ids
        )


def changes_between(last: Manifest, now: Manifest, description: Description) -> ChangedCases:
    """Says which cases have changed. A scan that was labelled may have got another id."""
    before, after = (_digests(m.shards + m.test_shards) for m in (last, now))
    was_unlabelled, is_unlabelled = _digests(last.unlabelled), _digests(now.unlabelled)
    gone = was_unlabelled.keys() - is_unlabelled.keys()
    by_voxels = {voxels: id for id, voxels in _voxels(last.unlabelled).items() if id in gone}
    voxels = _voxels(now.shards + now.test_shards)
    labelled = {
        id: id if id in gone else by_voxels[voxels[id]]
        for id in after.keys() - before.keys()
        if id in gone or voxels.get(id) in by_voxels
    }
    added = (after.keys() - before.keys() - labelled.keys()) | (
        is_unlabelled.keys() - was_unlabelled.keys()
    )
    corrected = [
        id
        for old, new in ((before, after), (was_unlabelled, is_unlabelled))
        for id in new
        if old.get(id) and old[id] != new[id]
    ]
    left = (before.keys() - after.keys()) | (gone - set(labelled.values()))
    listed = {*now.case_ids, *now.excluded, *(rejected.case for rejected in now.rejected)}
    removed = [id if id in listed else shown_id(id, description) for id in left]
    return ChangedCases(*(tuple(sorted(ids)) for ids in (added, corrected, labelled, removed)))


def former_folds(
    last: Manifest | None, shards: Sequence[Shard], ids: Collection[str]
) -> dict[str, int]:
    """Returns by fingerprint the folds of `ids` and of those who left before, unless now back."""
    if last is None:
        return {}
    folds = last.former_folds | {
        fingerprint: shard.fold
        for shard in reversed(last.all_shards)
        for id in shard.cases
        if id in ids
        for fingerprint in shard.fingerprints.get(id, ())
    }
    for shard in shards:
        for fingerprint in (entry for of_case in shard.fingerprints.values() for entry in of_case):
            if shard.fold != NO_MASK or folds.get(fingerprint) == NO_MASK:
                folds.pop(fingerprint, None)
    return dict(sorted(folds.items()))


def _digests(shards: Sequence[Shard]) -> dict[str, str]:
    return {id: shard.digests.get(id, "") for shard in shards for id in shard.cases}


def _voxels(shards: Sequence[Shard]) -> dict[str, str]:
    """Returns each case's first fingerprint, which is that of its own voxels."""
    return {id: entries[0] for s in shards for id, entries in s.fingerprints.items() if entries}
