"""The 3D U-Net. It takes any batch size and any spatial size, and gives logits of that size."""

import keras
import numpy as np

from prep.planning.network import total_stride
from prep.planning.plan import Network
from train.model.layers import CropLike, NormActivation, PadToMultiple, Tensor


def unet(
    network: Network, channels: int, outputs: int, precision: str = "float32", seed: int = 0
) -> keras.Model:
    """`precision` is set on each layer, so Keras's global policy is neither read nor changed."""
    seeds = np.random.default_rng(seed)

    def common(name: str) -> dict[str, object]:
        initializer = keras.initializers.HeNormal(int(seeds.integers(2**31 - 1)))
        return {
            "name": name,
            "dtype": precision,
            "kernel_initializer": initializer,
            "data_format": "channels_last",
        }

    def blocks(x: Tensor, stage: int, stride: tuple[int, ...], name: str) -> Tensor:
        for block, strides in (("a", stride), ("b", (1, 1, 1))):
            # No bias: the normalisation would subtract it again.
            x = keras.layers.Conv3D(
                widths[stage],
                network.kernels[stage],
                strides,
                "same",
                use_bias=False,
                **common(f"{name}{block}_conv"),
            )(x)
            x = NormActivation(name=f"{name}{block}_norm", dtype=precision)(x)
        return x

    widths = [
        min(network.filters << stage, network.max_filters) for stage in range(len(network.strides))
    ]
    image = keras.Input((None, None, None, channels), name="image")
    x = PadToMultiple(total_stride(network), name="pad", dtype=precision)(image)
    skips = []
    for stage, stride in enumerate(network.strides):
        x = blocks(x, stage, stride, f"down{stage}")
        skips.append(x)
    for stage in reversed(range(len(skips) - 1)):
        stride = network.strides[stage + 1]
        x = keras.layers.Conv3DTranspose(
            widths[stage], stride, stride, use_bias=False, **common(f"up{stage}_expand")
        )(x)
        x = keras.layers.Concatenate(name=f"up{stage}_join", dtype=precision)([x, skips[stage]])
        x = blocks(x, stage, (1, 1, 1), f"up{stage}")
    x = keras.layers.Conv3D(outputs, 1, **common("head"))(x)
    return keras.Model(image, CropLike(name="logits", dtype="float32")(x, image), name="unet")


def with_deep_supervision(
    model: keras.Model, network: Network, seed: int = 0
) -> tuple[keras.Model, list[tuple[int, ...]]]:
    """A model that shares the U-Net's layers and also has a head on each coarser decoder stage.

    Returns it with each output's stride. As in nnU-Net, the coarsest decoder stage gets no head.
    """
    logits = [model.output]
    strides: list[tuple[int, ...]] = [(1, 1, 1)]
    for stage in range(1, len(network.strides) - 2):
        features = model.get_layer(f"up{stage}b_norm")
        stride = tuple(np.prod(network.strides[: stage + 1], axis=0).tolist())
        head = keras.layers.Conv3D(
            model.output.shape[-1],
            1,
            kernel_initializer=keras.initializers.HeNormal(seed + stage),
            data_format="channels_last",
            name=f"head{stage}",
            dtype=features.dtype_policy,
        )
        logits.append(
            CropLike(stride, name=f"logits{stage}", dtype="float32")(
                head(features.output), model.input
            )
        )
        strides.append(stride)
    return keras.Model(
        model.input, {f"level{n}": one for n, one in enumerate(logits)}, name="supervised_unet"
    ), strides
