"""Finds the code, type and colour of a structure from its name, or from the user's table.

Every built-in code is pydicom's copy of the DICOM standard's, named here by its keyword. A name
must fit whole, as no code is better than a wrong one.
"""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

from PIL import ImageColor

from prep.core.pictures import colour
from prep.core.plan import Label


class Concept(NamedTuple):
    """A coded concept, with its fields in the order that pydicom and highdicom take them."""

    code: str
    scheme: str
    meaning: str


class Coding(NamedTuple):
    """How a result describes one structure. What a user's row leaves empty stays as it is."""

    term: Concept | None = None
    category: Concept | None = None
    side: Concept | None = None
    # An RTSTRUCT's RTROIInterpretedType.
    roi_type: str = ""
    colour: tuple[int, ...] = ()


Words = tuple[str, ...]
# The user's rows, by `words_of` their names.
CodeTable = Mapping[Words, Coding]

# Each keyword with a colour, and its further spellings. These lie on both sides of the body.
_PAIRED = {
    "AdrenalGland": "gold adrenal glnd_adrenal suprarenal_gland",
    "Amygdala": "orchid",
    "BrachialPlexus": "khaki brachial_plex",
    "Breast": "lightpink",
    "CaudateNucleus": "skyblue",
    "Clavicle": "wheat clavicula",
    "Eye": "aquamarine eyes",
    "Femur": "navajowhite",
    "HeadOfFemur": "burlywood femoral_head",
    "Hippocampus": "yellowgreen",
    "Humerus": "moccasin",
    "Kidney": "chocolate kidneys",
    "LateralVentricle": "slateblue",
    "Lens": "cyan",
    "LowerLobeOfLung": "steelblue",
    "Lung": "lightskyblue lungs",
    "OpticNerve": "yellow optic_nrv",
    "Ovary": "plum",
    "ParotidGland": "darkorange parotid parotids glnd_parotid",
    "Putamen": "hotpink",
    "Scapula": "tan",
    "SeminalVesicle": "mediumpurple seminal_vesicles seminal_ves",
    "SubmandibularGland": "mediumseagreen glnd_submand",
    "Thalamus": "seagreen",
    "UpperLobeOfLung": "powderblue",
    "Ureter": "goldenrod",
}
_UNPAIRED = {
    "Aorta": "crimson a_aorta",
    "Bladder": "yellow urinary_bladder",
    "Brain": "pink",
    "BrainStem": "limegreen",
    "Cerebellum": "palevioletred",
    "Colon": "peru",
    "Duodenum": "sandybrown",
    "Esophagus": "darkturquoise oesophagus",
    "Gallbladder": "olivedrab gall_bladder",
    "Heart": "indianred",
    "InferiorVenaCava": "royalblue ivc postcava",
    "Larynx": "mediumaquamarine",
    "LeftAtrium": "lightcoral",
    "LeftVentricleMyocardium": "firebrick lv_myocardium myocardium_left_ventricle",
    "Liver": "sienna",
    "Mandible": "ivory bone_mandible",
    "OpticChiasm": "greenyellow chiasm",
    "OralCavity": "salmon",
    "Pancreas": "orange",
    "Pituitary": "violet pituitary_gland",
    "Prostate": "mediumorchid",
    "Rectum": "saddlebrown",
    "RightAtrium": "cornflowerblue",
    "Sacrum": "cornsilk",
    "Skull": "beige",
    "SmallIntestine": "lightsalmon small_bowel",
    "SpinalCord": "springgreen",
    "Spleen": "darkorchid",
    "Sternum": "linen",
    "Stomach": "darksalmon",
    "Thyroid": "turquoise thyroid_gland glnd_thyroid",
    "Trachea": "paleturquoise",
    "Uterus": "deeppink",
}
_ABNORMAL = {
    "Cyst": "deepskyblue cysts",
    "Edema": "lawngreen oedema",
    "Hemorrhage": "darkred haemorrhage",
    "Lesion": "orangered lesions",
    "Necrosis": "dimgrey",
    "Neoplasm": "red tumor tumour tumors tumours",
    "NeoplasmSecondary": "magenta metastasis metastases",
    "Nodule": "tomato nodules",
}
# The brain has ventricles too, so these need another label that is surely of the heart.
_VENTRICLES = {"LeftVentricle": "tomato lv", "RightVentricle": "dodgerblue rv"}
_OF_THE_HEART = re.compile(r"heart|cardi|^myo$|atrium", re.IGNORECASE)
# The standard's lists of terms (CIDs), each with the keyword of its category.
_CATEGORIES = {
    9534: "RTTarget",
    7194: "MorphologicallyAbnormalStructure",
    7191: "Tissue",
    7192: "AnatomicalStructure",
    7193: "PhysicalObject",
    7197: "BodySubstance",
}
_SPELLINGS = {"l": "left", "lt": "left", "r": "right", "rt": "right", "vertebrae": "vertebra"}
_SIDES = ("left", "right")
_TUMOUR = re.compile(r"tumou?r|lesion|cancer|carcinoma|metasta", re.IGNORECASE)


def codings_of(labels: Sequence[Label], table: CodeTable) -> list[Coding]:
    """Describes all labels but background. Each gets a type and a colour, and perhaps a term."""
    has_heart = any(_OF_THE_HEART.search(label.name) for label in labels)
    codings: list[Coding] = []
    for label in labels[1:]:
        words = words_of(label.name)
        known = _built_in(label.name, has_heart)
        if not known.colour or known.colour in (coding.colour for coding in codings):
            known = known._replace(colour=colour(label.value))
        coding = known._replace(roi_type=_roi_type(label.name))
        rest, side = _without_side(words)
        # A row for the kidney holds for either side, and one for the left kidney overrides it.
        for row, named_side in ((table.get(rest), side), (table.get(words), known.side)):
            if row and row.term:
                _, in_term = _without_side(words_of(row.term.meaning))
                coding = coding._replace(side=None if in_term else named_side)
            if row:
                coding = coding._replace(**{k: v for k, v in row._asdict().items() if v})
        codings.append(coding)
    return codings


def words_of(name: str) -> Words:
    """Reduces a name to its sorted words, so that Kidney_L and "left kidney" are the same."""
    name = unicodedata.normalize("NFKC", name)
    spaced = re.sub(r"(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", name)
    # Any other sign is a word, as liver+ or ~liver may well be another structure.
    words = re.findall(r"[^\W_]+|\S(?<![_.,()-])", spaced.casefold())
    return tuple(sorted(_SPELLINGS.get(word, word) for word in words if word not in ("of", "the")))


def term_named(name: str) -> Coding | None:
    """Finds a term by a built-in spelling or by the standard's own, perhaps with a side."""
    known = _built_in(name, has_heart=True)
    return known._replace(colour=()) if known.term else _standard_terms().get(words_of(name))


@cache
def standard_list(number: int) -> dict[Words, Concept]:
    """Returns the terms of one of the standard's lists (a CID), by their keywords' words."""
    from pydicom.sr.codedict import Collection  # On demand, as it is slow to import.

    concepts = Collection(f"CID{number}").concepts
    return {words_of(keyword): Concept(*code[:3]) for keyword, code in concepts.items()}


def category_of(term: Concept) -> Concept | None:
    """Returns the category under which the standard lists a code, if it does."""
    listed = _standard_terms().values()
    return next((one.category for one in listed if one.term and one.term[:2] == term[:2]), None)


def _built_in(name: str, has_heart: bool) -> Coding:
    if target := re.fullmatch(r"([gcp]tv)[pn]?[\s_-]*\d*", name.strip().lower()):
        return _standard_terms()[target[1],]
    words = words_of(name)
    rest, side = _without_side(words)
    spelt = _spelt(_PAIRED | _UNPAIRED | _ABNORMAL | (_VENTRICLES if has_heart else {}))
    if words in spelt:
        return spelt[words]
    # A term of one word, such as Head or Media, could mean anything.
    if len(rest) > 1 and words in _standard_terms():
        return _standard_terms()[words]
    is_paired = rest in _spelt(_PAIRED) or not {"artery", "vein", "muscle"}.isdisjoint(rest)
    if side and is_paired and (paired := spelt.get(rest) or _standard_terms().get(rest)):
        return paired._replace(side=side)
    for (word, *more), abnormal in _spelt(_ABNORMAL).items():  # As in liver_tumor.
        organ = tuple(other for other in rest if other != word)
        if not more and word in rest and organ in _spelt(_PAIRED | _UNPAIRED):
            return abnormal
    return Coding()


def _without_side(words: Words) -> tuple[Words, Concept | None]:
    sides = tuple(word for word in words if word in _SIDES)
    if len(sides) != 1:
        return words, None
    return tuple(word for word in words if word not in _SIDES), standard_list(244)[sides]


def _spelt(entries: Mapping[str, str]) -> dict[Words, Coding]:
    return {words: coding for entry in entries.items() for words, coding in _spellings(*entry)}


@cache
def _spellings(keyword: str, entry: str) -> list[tuple[Words, Coding]]:
    from pydicom.sr.codedict import codes

    colour_name, *others = entry.split()
    coding = _standard_terms().get(words_of(keyword)) or Coding(
        Concept(*getattr(codes.SCT, keyword)[:3]), standard_list(7150)["anatomical", "structure"]
    )
    coding = coding._replace(colour=ImageColor.getrgb(colour_name))
    return [(words_of(name), coding) for name in (keyword, keyword.lower(), *others)]


@cache
def _standard_terms() -> dict[Words, Coding]:
    terms: dict[Words, Coding] = {}
    for number, keyword in _CATEGORIES.items():
        category = standard_list(9580)[words_of(keyword)]
        terms = {w: Coding(term, category) for w, term in standard_list(number).items()} | terms
    return terms


def _roi_type(name: str) -> str:
    """Guesses from a label's name the type by which planning systems sort structures."""
    if target := re.match(r"[GCP]TV", name.upper()):
        return target[0]
    return "GTV" if _TUMOUR.search(name) else "ORGAN"
