"""`dataset.json` as the Decathlon and nnU-Net (versions 1 and 2) write it, and `--labels` files."""

from typing import Any

import msgspec

from prep.findings import Finding, UsageError, first_few
from prep.limits import MAX_LABEL_VALUE, MAX_LABELS
from prep.sources.case import Labels
from prep.storage import Storage, read_json


class _Pair(msgspec.Struct):
    image: str
    label: str | None = None


class _Files(msgspec.Struct):
    images: list[str]
    label: str | None = None


class DatasetJson(msgspec.Struct):
    """Only the fields that matter: the others are often misspelt or miscounted."""

    modality: dict[int, str] = {}
    channel_names: dict[int, str] = {}
    labels: dict[str, Any] | None = None
    training: list[_Pair] = []
    dataset: dict[str, _Files] = {}
    regions_class_order: list[int] | None = None

    @property
    def channels(self) -> tuple[str, ...]:
        return tuple(name for _, name in sorted((self.channel_names or self.modality).items()))


def order_findings(declared: DatasetJson, labels: Labels | None, path: str) -> tuple[Finding, ...]:
    """nnU-Net paints each region in turn with its entry of `regions_class_order`.

    Here a voxel gets the label whose regions fit best. That is the same wherever painting gives
    each label back.
    """
    if not labels or not labels.regions or (order := declared.regions_class_order) is None:
        return ()
    pairs = zip(labels.regions.values(), order, strict=False)
    painted = {value: new for region, new in pairs for value in region}
    odd = [f"{value} as {new}" for value, new in sorted(painted.items()) if value != new]
    if not odd and len(order) == len(labels.regions):
        return ()
    effect = f"would write {first_few(odd)}" if odd else "has not one entry for each region"
    cause = f"regions_class_order {effect}, and is not followed: masks keep the values trained on"
    return (Finding("region-order", cause, "Renumber the predicted masks if you need that.", path),)


def read_labels_file(storage: Storage, path: str) -> Labels:
    """A JSON object of labels, alone or under the key `labels`."""
    content = read_json(storage, path, dict[str, Any])
    nested = content.get("labels")
    return parse_labels(nested if isinstance(nested, dict) else content, path)


def parse_labels(entries: dict[str, Any], path: str) -> Labels:
    """Takes `{"1": "liver"}`, `{"liver": 1}` and regions such as `{"tumour": [1, 2]}`."""
    regions: dict[str, tuple[int, ...]] = {}
    try:
        if all(key.strip().isdecimal() for key in entries):
            names = msgspec.convert({int(k): v for k, v in entries.items()}, dict[int, str])
        else:
            names, regions = _by_name(
                msgspec.convert(entries, dict[str, int | list[int]], strict=False)
            )
    except ValueError as error:
        example = 'Write them as {"0": "background", "1": "liver"} or {"background": 0, "liver": 1}'
        raise UsageError(f"the labels in {path} cannot be read: {error}. {example}.") from None
    names = dict(sorted({0: "background", **names}.items()))
    if min(names) < 0 or max(names) > MAX_LABEL_VALUE or not 1 < len(names) <= MAX_LABELS:
        raise UsageError(
            f"{path} declares {len(names) - 1} labels besides background, with values from "
            f"{min(names)} to {max(names)}. Declare 1 to {MAX_LABELS - 1}, with values from 1 to "
            f"{MAX_LABEL_VALUE:,}."
        )
    ignore = next((value for value, name in names.items() if name == "ignore"), None)
    return Labels(names, regions, ignore)


def _by_name(
    entries: dict[str, int | list[int]],
) -> tuple[dict[int, str], dict[str, tuple[int, ...]]]:
    groups = {name: tuple(v) if isinstance(v, list) else (v,) for name, v in entries.items()}
    names = {value: f"label {value}" for values in groups.values() for value in values if value}
    names |= {values[0]: name for name, values in groups.items() if len(values) == 1}
    if all(len(values) == 1 for values in groups.values()):
        return names, {}
    return names, {name: v for name, v in groups.items() if v != (0,) and name != "ignore"}
