"""The U-Net's transposed convolutions as matrix products.

Their kernels are as large as their strides, so each coarse voxel fills its own block of fine ones.
XLA would instead convolve an input that it has spread out with zeros.
"""

from functools import partial

import keras
from keras import ops

from train.backend.interface import Tensor


def expand_by_matrix_products(model: keras.Model) -> None:
    for layer in model.layers:
        if isinstance(layer, keras.layers.Conv3DTranspose):
            layer.call = partial(_expand, kernel=layer.kernel)


def _expand(x: Tensor, kernel: Tensor) -> Tensor:
    (_, nx, ny, nz, channels), (sx, sy, sz, filters, _) = ops.shape(x), kernel.shape
    matrix = ops.transpose(ops.reshape(kernel, (-1, channels)))
    blocks = ops.matmul(ops.reshape(x, (-1, channels)), matrix)
    blocks = ops.reshape(blocks, (-1, ny, nz, sx, sy, sz * filters))
    fine = ops.transpose(blocks, (0, 3, 1, 4, 2, 5))
    return ops.reshape(fine, (-1, nx * sx, ny * sy, nz * sz, filters))
