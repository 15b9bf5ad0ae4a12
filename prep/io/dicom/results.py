"""What both kinds of DICOM result share: the source's headers, its text, and their own identity.

Other programs match a result to its patient by the bytes of its text, and many scans hold those in
a character set that they do not declare. So text is copied, and never decoded.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from highdicom.sr import CodedConcept
from pydicom import DataElement, Dataset, charset, uid, valuerep
from pydicom.dataelem import RawDataElement, convert_raw_data_element

from prep.core.findings import BadCase
from prep.core.plan import Label
from prep.core.version import release
from prep.io.dicom.codes import Coding, Concept
from prep.io.dicom.file import dicom_errors, muted, parse_header, texts_of
from prep.io.scan import Scan
from prep.io.segments import Segments, segment_names

_UTF_8 = "ISO_IR 192"
# These begin in ASCII, though pydicom writes Latin-1 under them too.
_ASCII_SETS = ("", "ISO_IR 6", "ISO 2022 IR 6")

_TISSUE = Concept("85756007", "SCT", "Tissue")
# A result must have these, and they may be empty. Anonymisers often remove them.
_MAY_BE_EMPTY = (
    "PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID",
    "StudyDate", "StudyTime", "ReferringPhysicianName", "PositionReferenceIndicator",
)  # fmt: skip
_NEEDED = (
    "SOPClassUID", "SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID", "FrameOfReferenceUID",
)  # fmt: skip
# highdicom refuses a source in which one of these does not parse.
_PARSERS: dict[str, Callable[[str], object]] = {
    "PatientBirthDate": valuerep.DA,
    "StudyDate": valuerep.DA,
    "StudyTime": valuerep.TM,
    "PatientSex": {sex: sex for sex in "MFO"}.get,
}


def source_headers(scan: Scan) -> dict[str, Any]:
    """Parses a fresh copy of each slice's header, by its path, mended as highdicom needs it."""
    headers = {path: parse_header(content, path) for path, content in scan.headers.items()}
    first = next(iter(headers.values()))
    for path, header in headers.items():
        with dicom_errors(path):
            if header is first:
                _keep_bytes(header)
            if lacking := [name for name in _NEEDED if not header.get(name)]:
                raise _unwritable(f"the scan lacks {', '.join(lacking)}", scan)
    with dicom_errors(scan.path):
        _mend_patient_and_study(first)
        # Slices may differ in the last digit, which the reader has allowed and highdicom does not.
        for name in filter(first.__contains__, ("ImageOrientationPatient", "PixelSpacing")):
            for header in headers.values():
                header[name] = first[name]
    return headers


def settle_names(result: Dataset, source: Dataset, labels: Sequence[Label]) -> list[str]:
    """Sets the character set of `result`, and returns the labels' names as it can hold them.

    That is the scan's own set. UTF-8 replaces it only if the labels need that, and no byte changes.
    """
    terms = texts_of(source.get("SpecificCharacterSet") or None)
    names = segment_names(labels, lambda name: _can_hold(terms, name))
    if names != segment_names(labels) and all(map(_is_ascii, result.iterall())):
        terms = [_UTF_8]
        names = segment_names(labels)
    result.pop("SpecificCharacterSet", None)
    if terms:
        result.SpecificCharacterSet = terms
    return names


def description_of(segments: Segments) -> str:
    """Returns the line by which a viewer lists a result."""
    return f"{segments.maker}: automatic, not approved"


def code_items(coding: Coding) -> tuple[CodedConcept, CodedConcept]:
    """Returns a structure's category, and its term with any side. An unknown one is "Tissue"."""
    term = CodedConcept(*coding.term or _TISSUE)
    if coding.side:
        term.SegmentedPropertyTypeModifierCodeSequence = [CodedConcept(*coding.side)]
    return CodedConcept(*coding.category or _TISSUE), term


def result_identity(segments: Segments, series_number: int) -> dict[str, Any]:
    """Returns the arguments with which highdicom makes a result a new series of ours."""
    return {
        "series_instance_uid": uid.generate_uid(None),
        "sop_instance_uid": uid.generate_uid(None),
        "series_number": series_number,
        "instance_number": 1,
        "series_description": description_of(segments),
        "manufacturer": "voxshard",
        "manufacturer_model_name": "voxshard",
        "software_versions": release(),
        "device_serial_number": "none",
        # `settle_names` gives it the scan's, which highdicom may not know.
        "specific_character_set": None,
    }


@contextmanager
def refusals_as_bad_case(scan: Scan) -> Iterator[None]:
    """Turns highdicom's refusals of a source into `BadCase`, and mutes it, as it may quote PHI."""
    try:
        with muted:
            yield
    except BadCase:
        raise
    except (ValueError, TypeError, AttributeError, KeyError, IndexError, RuntimeError) as error:
        cause = f"the scan's tags break the DICOM standard ({type(error).__name__})"
        raise _unwritable(cause, scan) from error


def _mend_patient_and_study(header: Any) -> None:
    header.update({name: None for name in _MAY_BE_EMPTY if name not in header})
    # Some systems write more than the standard allows. The UID is what identifies a study.
    if isinstance(header.StudyID, bytes) and header.StudyID.isascii():
        header.StudyID = header.StudyID[:16]
    if not re.fullmatch(r"\d{3}[DWMY]", str(header.get("PatientAge"))):
        header.pop("PatientAge", None)
    for name, parse in _PARSERS.items():
        # Old systems write 1953.06.07 and 10:11:12, and anonymisers write zeros.
        text = re.sub("[.]" if "Date" in name else ":", "", str(header.get(name) or "").strip())
        try:
            is_valid = parse(text) is not None
        except ValueError:
            is_valid = False
        setattr(header, name, text if is_valid else None)


def _keep_bytes(data: Any) -> None:
    """Keeps each text of a header that was just read from being decoded, and so encoded anew."""
    for raw in list(data.values()):
        if not isinstance(raw, RawDataElement):
            vr = raw.VR
        elif raw.tag.is_private:
            continue
        else:
            vr = convert_raw_data_element(raw._replace(value=b"", length=0)).VR
        if vr == "SQ":
            for item in data[raw.tag].value:
                _keep_bytes(item)
        elif vr in valuerep.CUSTOMIZABLE_CHARSET_VR and isinstance(raw.value, bytes):
            text = raw.value.rstrip(b"\0 ")
            # Taken as converted, or a letter's second byte may pass for the backslash of a list.
            kept = valuerep.PersonName(text) if vr == "PN" else text
            data[raw.tag] = DataElement(raw.tag, vr, kept, already_converted=True)


def _can_hold(terms: Sequence[str], name: str) -> bool:
    if name.isascii():
        return True
    if not terms or (
        terms[0] in _ASCII_SETS and any("\x80" <= letter <= "\xff" for letter in name)
    ):
        return False
    with suppress(UnicodeError, LookupError):
        encodings = [charset.python_encoding[term] for term in terms]
        return (
            charset.decode_bytes(charset.encode_string(name, encodings), encodings, set()) == name
        )
    return False


def _is_ascii(element: DataElement) -> bool:
    """Tells whether copied text is ASCII. ISO 2022 uses such bytes too, after an escape."""
    text = getattr(element.value, "original_string", element.value)
    is_copy = element.VR in valuerep.CUSTOMIZABLE_CHARSET_VR and isinstance(text, bytes)
    return not is_copy or (text.isascii() and b"\x1b" not in text)


def _unwritable(cause: str, scan: Scan) -> BadCase:
    return BadCase(
        "no-dicom-result",
        f"{cause}, so no DICOM result can refer to it",
        "Export the series again, or use --format nifti or seg.nrrd.",
        scan.path,
    )
