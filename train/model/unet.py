"""The 3D U-Net. It takes any batch size and any spatial size, and gives logits of that size.

The full network is nnU-Net's. Most of its time goes to the first stage, where there are the most
voxels and the fewest filters. The light one enters the second stage straight from the image, and
at full resolution only sharpens the result against one convolution of the image. It also adds its
skips, where the full one concatenates them, which halves the cost of the next convolution.

Either can have a residual encoder. Each stage then goes on with residual blocks after its first
convolution, and the decoder makes up for their cost with one convolution in each stage.
"""

from collections.abc import Sequence

import keras
import numpy as np

from prep.plan import Network
from prep.planning.network import total_stride
from prep.scans.grid import as_shape
from train.config.settings import Stretch
from train.model.layers import (
    Condition,
    CropLike,
    HeNormal,
    NormActivation,
    PadToMultiple,
    StretchContrast,
    Tensor,
)

CONDITION = "_condition"
_UNIT = (1, 1, 1)
# Small first logits make the first steps learn shapes, and not undo a confident guess.
_HEAD_VARIANCE = 0.2


def image_layers(network: Network) -> tuple[str, ...]:
    """The names of the layers that read the image's channels."""
    return ("down0a_conv", "down1a_conv") if network.light else ("down0a_conv",)


def residual_blocks(network: Network, stage: int) -> int:
    """Each has two convolutions. The full network has those of nnU-Net's residual presets."""
    return 1 if network.light else (1, 3, 4, 6)[min(stage, 3)]


def inputs_of(image: Tensor, covariates: Tensor) -> Tensor:
    """What a U-Net is called with. `covariates` has no columns if it takes none."""
    return (image, covariates) if covariates.shape[-1] else image


def unet(
    network: Network,
    channels: int,
    outputs: int,
    precision: str = "float32",
    seed: int = 0,
    covariates: int = 0,
    stretch: Sequence[Stretch] = (),
) -> keras.Model:
    """With `covariates`, the size of a second input, the model takes `(image, covariates)`.

    `precision` is set on each layer, so Keras's global policy is neither read nor changed.
    """
    seeds, widths, kernels = np.random.default_rng(seed), network.widths, network.kernels

    def common(name: str, variance: float = 2.0) -> dict[str, object]:
        draw = int(seeds.integers(2**31 - 1))
        return {
            "name": name,
            "dtype": precision,
            "kernel_initializer": HeNormal(variance, draw),
            "data_format": "channels_last",
        }

    def convolve(
        x: Tensor, stage: int, kernel: Sequence[int], stride: Sequence[int], name: str
    ) -> Tensor:
        # No bias: the normalisation would subtract it again.
        options = common(f"{name}_conv")
        return keras.layers.Conv3D(
            widths[stage], kernel, stride, "same", use_bias=False, **options
        )(x)

    def activate(x: Tensor, name: str) -> Tensor:
        return NormActivation(name=f"{name}_norm", dtype=precision)(x)

    def block(x: Tensor, stage: int, name: str) -> Tensor:
        return activate(convolve(x, stage, kernels[stage], _UNIT, name), name)

    def encode(x: Tensor, stage: int, kernel: Sequence[int], stride: Sequence[int]) -> Tensor:
        name = f"down{stage}"
        x = activate(convolve(x, stage, kernel, stride, f"{name}a"), f"{name}a")
        if not network.residual:
            return condition(block(x, stage, f"{name}b"), name)
        for number in range(residual_blocks(network, stage)):
            own = f"{name}_residual{number}"
            change = convolve(block(x, stage, f"{own}a"), stage, kernels[stage], _UNIT, f"{own}b")
            x = activate(keras.layers.Add(name=f"{own}_join", dtype=precision)([x, change]), own)
        return condition(x, name)

    def decode(x: Tensor, stage: int) -> Tensor:
        name = f"up{stage}"
        if network.light and stage == 0:
            return condition(activate(x, name), name)
        for part in "b" if network.residual else "ab":
            x = block(x, stage, name + part)
        return condition(x, name)

    def condition(x: Tensor, name: str) -> Tensor:
        return Condition(name=name + CONDITION, dtype=precision)(x, row) if covariates else x

    image = keras.Input((None, None, None, channels), name="image")
    row = keras.Input((covariates,), name="covariates")
    rows = [(one.channel, one.centre, one.width) for one in stretch]
    x = StretchContrast(rows, name="stretch", dtype="float32")(image) if rows else image
    x = PadToMultiple(total_stride(network), name="pad", dtype=precision)(x)
    skips = []
    for stage, (kernel, stride) in enumerate(zip(kernels, network.strides, strict=True)):
        if network.light and stage == 0:
            skips.append(convolve(x, stage, kernel, stride, "down0a"))
            continue
        if network.light and stage == 1:
            # It sees every voxel of the coarse cells that it spans.
            kernel = as_shape(np.multiply(kernel, stride))
        x = encode(x, stage, kernel, stride)
        skips.append(x)
    join = keras.layers.Add if network.light else keras.layers.Concatenate
    for stage in reversed(range(len(skips) - 1)):
        stride = network.strides[stage + 1]
        x = keras.layers.Conv3DTranspose(
            widths[stage], stride, stride, use_bias=False, **common(f"up{stage}_expand")
        )(x)
        x = decode(join(name=f"up{stage}_join", dtype=precision)([x, skips[stage]]), stage)
    x = keras.layers.Conv3D(outputs, 1, **common("head", _HEAD_VARIANCE))(x)
    # On the logits too: through the head alone, a label that a covariate decides is slow to learn.
    x = condition(x, "head")
    logits = CropLike(name="logits", dtype="float32")(x, image)
    return keras.Model((image, row) if covariates else image, logits, name="unet")


def with_deep_supervision(
    model: keras.Model, network: Network, seed: int = 0
) -> tuple[keras.Model, list[tuple[int, ...]]]:
    """A model that shares the U-Net's layers and also has a head on each coarser decoder stage.

    Returns it with each output's stride. As in nnU-Net, the coarsest decoder stage gets no head.
    """
    logits = [model.output]
    strides: list[tuple[int, ...]] = [(1, 1, 1)]
    for stage in range(1, len(network.strides) - 2):
        features = model.get_layer(f"up{stage}{CONDITION if len(model.inputs) > 1 else 'b_norm'}")
        stride = tuple(np.prod(network.strides[: stage + 1], axis=0).tolist())
        head = keras.layers.Conv3D(
            model.output.shape[-1],
            1,
            kernel_initializer=HeNormal(_HEAD_VARIANCE, seed + stage),
            data_format="channels_last",
            name=f"head{stage}",
            dtype=features.dtype_policy,
        )
        logits.append(
            CropLike(stride, name=f"logits{stage}", dtype="float32")(
                head(features.output), model.inputs[0]
            )
        )
        strides.append(stride)
    return keras.Model(
        model.input, {f"level{n}": one for n, one in enumerate(logits)}, name="supervised_unet"
    ), strides
