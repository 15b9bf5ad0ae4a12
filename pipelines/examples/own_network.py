"""Trains, tests and exports its own network and loss. Give it the folder Task04_Hippocampus."""

import sys
from typing import Any

from keras import Input, Model, layers, ops

from pipelines.command import main as voxshard
from pipelines.examples.pacs import write_as_mri


def network(channels: int, outputs: int) -> Model:
    x = image = Input((None, None, None, channels))
    for stride in (2, 1, 2, 1, 1):
        x = layers.ReLU()(layers.BatchNormalization()(layers.Conv3D(32, 3, stride, "same")(x)))
    x = layers.concatenate([image, layers.Conv3DTranspose(7, 4, 4, activation="gelu")(x)])
    return Model(image, layers.Conv3D(outputs, 3, padding="same")(x))


def log_dice(terms: Any) -> Any:
    return terms.voxel_mean(terms.entropy) - terms.foreground_mean(ops.log(terms.overlap() + 0.1))


if __name__ == "__main__":
    source, *flags = sys.argv[1:]
    flags += [f"--network={__spec__.name}:network", f"--loss={__spec__.name}:log_dice"]
    if status := voxshard(["run", source, "own", "--test-fraction=0.1", *flags]):
        sys.exit(status)
    write_as_mri(f"{source}/imagesTr/hippocampus_001.nii.gz", "dicom")
    voxshard(["predict", "--model=own/export", "--input=dicom", "--output=rt", "--format=rtstruct"])
