"""A header may name any file as its voxels, and that file would then be copied into a record."""

from prep.scans import files
from prep.sources.case import Case
from prep.storage import Storage


def with_data_within(storage: Storage, case: Case, root: str) -> Case:
    """`root` is SOURCE, or the folder of its table."""
    for path in map(files.name_of, case.scans):
        if files.suffix(path) not in files.DETACHED_SUFFIXES:
            continue
        try:
            outside = files.data_outside(storage, path, root)
        except PermissionError as error:
            return case.with_fault(files.unreadable(error).finding)
        if outside:
            return case.with_fault(outside.finding)
    return case
