"""`--splits`: nnU-Net's `splits_final.json`."""

import msgspec

from prep.findings import UsageError
from prep.storage import Storage, read_json

# The fold of a case that every fold trains on and none scores.
TRAIN_ONLY = -1


class _Split(msgspec.Struct):
    val: list[str | int]
    train: list[str | int] | None = None


class Splits(msgspec.Struct, frozen=True):
    count: int
    folds: dict[str, int]


def read_splits(storage: Storage, path: str) -> Splits:
    splits = read_json(storage, path, list[_Split])
    if not splits:
        raise UsageError(f'{path} lists no folds. Write [{{"train": [...], "val": [...]}}, ...].')
    folds = {str(id): TRAIN_ONLY for split in splits for id in split.train or ()}
    for fold, split in enumerate(splits):
        for id in map(str, split.val):
            if folds.get(id, TRAIN_ONLY) not in (TRAIN_ONLY, fold):
                raise UsageError(
                    f"{path} validates {id} in folds {folds[id]} and {fold}. Keep it in one."
                )
            folds[id] = fold
    for fold, split in enumerate(splits):
        expected = {id for id, other in folds.items() if other != fold}
        if split.train and (odd := expected ^ set(map(str, split.train))):
            raise UsageError(
                f"{path}: {min(odd)} is in both or neither of fold {fold}'s train and val lists. "
                "A fold trains on every case that it does not validate; put the case in one list."
            )
    return Splits(len(splits), folds)
