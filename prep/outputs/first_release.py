"""Knows the files of release 01a4c74, which left no receipts, by their first bytes.

That also serves a folder that was copied without its hidden files.
"""

import json
import os
import re
import zlib

from prep.outputs.receipts import read_receipt
from prep.storage import Storage

_ENOUGH = 4096
_CSV, _VERSIONED = rb"\xef\xbb\xbf", rb'\{\n "format_version": \d,\n "'
_FINDINGS = _CSV + rb"severity,case,code,cause,remedy,file\r\n"
_PAGE = rb"<!doctype html>.*<title>voxshard: "
_PLAN, _SCORES = _VERSIONED + b"spacing_mm", rb'\{\n "mean_dice": [^\n]*\n "labels"'
# No time, name, level or system. nibabel, ITK and gzip each fill in one of them when they save.
_GZIP = rb"\x1f\x8b\x08\x00{6}\xff"
# For each command, its files by name or by ending. An empty start fits any content.
_STARTS = {
    "prep": {
        "findings.csv": _FINDINGS,
        "report.html": _PAGE + rb"[\d,]+ cases?, ",
        "manifest.json": _VERSIONED + b"compression",
        "plan.json": _PLAN,
    },
    "extract": {".nii.gz": _GZIP},
    "train": {
        "config.json": _VERSIONED + b"settings",
        "metrics.json": _SCORES,
        "report.html": _PAGE + b"training run",
    },
    "preview": {"": rb"\x89PNG.{8}IHDR\x00\x00\x05\x6a\x00\x00\x03\xcc\x08\x02.{11}IDAT"},
    "cross-validate": {
        "ensemble.json": _VERSIONED + b"runs",
        "metrics.json": _SCORES,
        "metrics-before-clean-up.json": _SCORES,
        ".nii.gz": _GZIP,
    },
    "predict": {
        "volumes.csv": _CSV + rb"case,label,name,volume_ml\r\n",
        "rejected.csv": _FINDINGS,
        "review.csv": _CSV + rb"case,doubt,certainty,agreement,kinds,reason\r\n",
        "report.html": _PAGE + rb"[\d,]+ masks? to check first",
        ".nii.gz": _GZIP,
    },
    "evaluate": {
        "cases.csv": _CSV + rb"case,label,name,[^\r]*,predicted,predictions\r\n",
        "means.csv": _CSV + rb"name,metric,mean,[^\r]*,predictions\r\n",
        "findings.csv": _FINDINGS,
        "report.html": _PAGE + b"mean Dice ",
        "metrics.json": _VERSIONED + b"truth",
    },
    "export": {
        "model-card.md": rb"# Model card\n\n[^\n]* for segmentation, trained with voxshard\.\n",
        "plan.json": _PLAN,
        "covariates.json": rb'\[\n \{\n  "name"',
        "model.onnx": rb"\x08.\x12\x07tf2onnx",
        "saved_model": b"",
        "predictor": b"",
        "ensemble.json": _VERSIONED + b"runs",
    },
}
# Where a file's start says too little, this one must be the release's too. It is replaced last.
_WITNESSES = {
    ("prep", "plan.json"): "manifest.json",
    ("export", "plan.json"): "model-card.md",
    ("export", "covariates.json"): "model-card.md",
    ("export", "model.onnx"): "model-card.md",
    ("export", "saved_model"): "model-card.md",
    ("export", "predictor"): "predictor/ensemble.json",
}
# Where a NIfTI-1 and a NIfTI-2 header keep their description, in which `predict` left its name.
_DESCRIPTIONS = 148, 240


def wrote(storage: Storage, command: str, path: str) -> bool:
    """Ask only of a path that has no receipt."""
    folder, name = os.path.split(path)
    starts = [start for end, start in _STARTS.get(command, {}).items() if name.endswith(end)]
    content = storage.read(path, _ENOUGH) if storage.is_file(path) else b""
    if not (starts and re.match(starts[0], content, re.DOTALL)):
        return False
    if witness := _WITNESSES.get((command, name)):
        beside = os.path.join(folder, witness)
        is_old = read_receipt(storage, beside) is None and wrote(storage, command, beside)
        return is_old and (command != "prep" or _is_applied(storage, path, beside))
    return starts[0] != _GZIP or _names_predict(content) == (command == "predict")


def _is_applied(storage: Storage, plan: str, manifest: str) -> bool:
    """A plan that differs from its manifest's was edited."""
    try:
        return bool(
            json.loads(storage.read(plan)) == json.loads(storage.read(manifest)).get("plan")
        )
    except ValueError:
        return False


def _names_predict(content: bytes) -> bool:
    try:
        header = zlib.decompressobj(wbits=31).decompress(content, _ENOUGH)
    except zlib.error:
        return False
    return any(header.startswith(b"voxshard ", offset) for offset in _DESCRIPTIONS)
