"""Opens a scan of any supported format."""

from prep.findings import BadCase
from prep.scans import files
from prep.scans.nifti import open_with_nibabel
from prep.scans.scan import EXPORT_AGAIN, Scan
from prep.storage import Storage


def open_scan(path: str) -> Scan:
    """Reads and checks the header of a local scan, and none of its voxels."""
    local = Storage()
    # The ITK readers are imported on demand: SimpleITK adds a third of a second to start-up.
    if local.is_folder(path):
        from prep.scans.dicom import open_series

        return open_series(path)
    for member in files.members(local, path):
        _check_file(local, member, is_header=member == path)
    if files.suffix(path) in files.NIBABEL_SUFFIXES:
        return open_with_nibabel(path)
    if files.suffix(path) or files.is_dicom_file(local, path):
        from prep.scans.itk import open_with_itk

        return open_with_itk(path)
    remedy = "Use NIfTI, Analyze, MGZ, NRRD, MetaImage or a DICOM folder."
    raise BadCase("unknown-format", "the file's name has no known scan suffix", remedy, path)


def _check_file(local: Storage, path: str, *, is_header: bool) -> None:
    if not local.is_file(path):
        raise files.missing(path)
    start = local.read(path, 64)
    if not start:
        raise BadCase("damaged-file", "the file is empty (zero bytes)", EXPORT_AGAIN, path)
    text = start.lstrip(b"\xef\xbb\xbf \t\r\n").lower() if is_header else b""
    if text.startswith((b"<!doctype", b"<html", b"<?xml", b"<head")):
        cause = "the file is an HTML page, not a scan"
        raise BadCase("damaged-file", cause, "The download failed: fetch it again.", path)
    if text.startswith(b"version https://git-lfs"):
        cause = "the file is a Git LFS pointer, not a scan"
        raise BadCase("damaged-file", cause, "Run git lfs pull.", path)
