"""What listing yields: the cases, and what SOURCE says about them all."""

import msgspec

from prep.findings import Finding


class Case(msgspec.Struct, frozen=True):
    """`fault` is set if listing already shows the case to be unusable."""

    id: str
    images: tuple[str, ...]
    label: str | None = None
    patient: str | None = None
    fold: int | None = None
    covariates: dict[str, str] = {}
    fault: Finding | None = None

    @property
    def scans(self) -> tuple[str, ...]:
        """The images, then the mask."""
        return (*self.images, self.label) if self.label else self.images


class Labels(msgspec.Struct, frozen=True):
    """Declared mask values. `regions` are named unions of values, as BraTS scores them."""

    names: dict[int, str]
    regions: dict[str, tuple[int, ...]] = {}
    ignore: int | None = None


class Description(msgspec.Struct, frozen=True):
    """Empty or None where SOURCE does not say."""

    layout: str
    channel_names: tuple[str, ...] = ()
    modalities: tuple[str, ...] = ()
    labels: Labels | None = None
    columns: tuple[str, ...] = ()
    warnings: tuple[Finding, ...] = ()


class Source(msgspec.Struct, frozen=True):
    description: Description
    cases: tuple[Case, ...]


class ListingOptions(msgspec.Struct, frozen=True):
    layout: str | None = None
    image_patterns: tuple[str, ...] = ()
    label_pattern: str | None = None
    drop_columns: tuple[str, ...] = ()
    # The output folder, which may lie inside SOURCE and is no case.
    output: str = ""
    # Set for prediction: the model's channel count. Masks are then optional.
    predict_channels: int | None = None
    # Set for evaluation. Images are then optional.
    scoring: bool = False

    @property
    def needs_labels(self) -> bool:
        return self.predict_channels is None


def lacking(what: str, remedy: str, file: str = "") -> Finding:
    return Finding("missing-file", f"the case has no {what}", remedy, file, rejects=True)
