"""The folder that is being listed, as every layout sees it."""

from dataclasses import dataclass
from functools import cached_property

from prep.core.findings import UsageError, counted, first_few
from prep.core.storage import Storage
from prep.io import files
from prep.io.dicom.index import DicomIndex, sort_files
from prep.io.drafts import SUGGESTED_FILE
from prep.sources.case import Contents, ListingOptions
from prep.sources.chosen_series import SeriesFilter
from prep.sources.headers import Headers
from prep.sources.layouts.case_folders import CaseFolder, case_folders
from prep.sources.tree import Tree, scans_in, walk

LAYOUTS = (
    "a Decathlon or nnU-Net raw folder (imagesTr and labelsTr), a folder with a folder for each "
    "case, a DICOM export with RTSTRUCT or SEG files, or a CSV with the columns case, image and "
    "label"
)
_BY_PATTERNS = (
    "For any other layout, give patterns such as --image-pattern 'img/{case}.nii.gz' "
    "--label-pattern 'seg/{case}.nii.gz'."
)


@dataclass(frozen=True)
class Root:
    """SOURCE, or the folder that holds it. Its files and headers are read once, on first use."""

    storage: Storage
    path: str
    options: ListingOptions
    contents: Contents
    rules: list[SeriesFilter]
    headers: Headers

    @cached_property
    def tree(self) -> Tree:
        """Every file below the folder."""
        return walk(self.storage, self.path, self.options.output)

    @cached_property
    def dicom(self) -> DicomIndex:
        """Its DICOM files, sorted into series and annotations. This reads every header."""
        return sort_files(self.headers.of(self.tree.maybe_dicom))

    @cached_property
    def scans_and_folders(self) -> tuple[list[str], list[CaseFolder]]:
        """The scans that lie directly in the folder, and the folders that may each be a case.

        A folder of DICOM slices is a scan, unless masks are expected and lie in such folders.
        """
        scans = scans_in(self.storage, self.path)
        folders = list(case_folders(self.storage, self.path, self.options.output))
        both = set(scans).intersection(folder.path for folder in folders)
        hold_more = any(len(folder.scans) > (folder.path in both) for folder in folders)
        if self.contents.has_masks and (self.options.label_pattern or hold_more):
            return [path for path in scans if path not in both], folders
        return scans, [folder for folder in folders if folder.path not in both]

    @property
    def has_case_folders(self) -> bool:
        """Whether any of those folders holds a scan."""
        return any(folder.scans for folder in self.scans_and_folders[1])

    def without_cases(self) -> UsageError:
        """Returns the error for a folder in which no layout finds a case."""
        scans, _ = self.scans_and_folders
        held = f"{counted(len(scans), 'scan')} with no folder of masks beside them"
        tables = [name for name in self.tree.names[self.path] if name.lower().endswith(".csv")]
        hint = f" To use {tables[0]}, give that file as --input." if tables else ""
        if SUGGESTED_FILE in tables:
            return UsageError(
                f"{self.path} has the masks of suggested scans. Give it as --masks, and the scans "
                "as --unlabelled."
            )
        return UsageError(
            f"{self.path} holds {held if scans else 'no scans'}.{unread_formats(self.tree)} "
            f"Give {LAYOUTS}. {_BY_PATTERNS}{hint}"
        )


def unread_formats(tree: Tree) -> str:
    """Returns a sentence on any files that may be scans in a format that is not read."""
    names = [
        name for in_folder in tree.names.values() for name in in_folder if files.unread_format(name)
    ]
    if not names:
        return ""
    formats = first_few(dict.fromkeys(map(files.unread_format, names)))
    return f" It has {first_few(names, 3)}, but {formats} is not read: use {files.READ_FORMATS}."
