"""Marks a NIfTI or NRRD mask as a model's draft, so that a copy under any name is known too.

The mark is a comment in the gzip or NRRD header. No editor keeps those, so a draft stops being one
when somebody saves it. A DICOM result has a mark of its own, in `prep/io/dicom/annotations.py`.
"""

from prep.core.findings import BadCase
from prep.core.storage import Storage

SUGGESTED_FILE = "suggested.csv"

_MARK = b"voxshard: a model-labelled draft"
_GZIP, _NRRD = b"\x1f\x8b\x08", b"NRRD"
_GZIP_HEADER_BYTES, _HAS_COMMENT = 10, b"\x10"


def marked_as_draft(content: bytes) -> bytes:
    """Adds the mark to a mask that voxshard has encoded. Other formats stay as they are."""
    if content.startswith(_GZIP + b"\0"):  # The fourth byte says that no optional field follows.
        header, rest = content[:_GZIP_HEADER_BYTES], content[_GZIP_HEADER_BYTES:]
        return _GZIP + _HAS_COMMENT + header[4:] + _MARK + b"\0" + rest
    if content.startswith(_NRRD):
        return content.replace(b"\n", b"\n# " + _MARK + b"\n", 1)
    return content


def is_draft(storage: Storage, path: str) -> bool:
    """Tells whether a file has the mark."""
    return storage.is_file(path) and _MARK in storage.read(path, 64)


def refuse_draft(path: str) -> None:
    """Raises `BadCase` if a local file that is to serve as the truth has the mark."""
    if is_draft(Storage(), path):
        cause = "the mask is a model-labelled draft, which nobody has corrected"
        remedy = "Correct it in an editor and save it. If it is right as it is, just save it."
        raise BadCase("draft", cause, remedy, path)
