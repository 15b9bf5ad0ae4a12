"""What a user might give as --network and --loss."""

import keras
from keras import layers, ops


def pooled(channels, outputs, size=(None, None, None), last=None):
    """Takes multiples of 2 × 2 × 1 only, and has every kind of state."""
    image = keras.Input((*size, channels))
    x = layers.Conv3D(6, 3, padding="same", kernel_regularizer=keras.regularizers.L2(1e-4))(image)
    skip = layers.ReLU()(layers.BatchNormalization()(x))
    x = layers.Conv3D(6, 1, trainable=False)(layers.MaxPooling3D((2, 2, 1))(skip))
    x = layers.UpSampling3D((2, 2, 1))(layers.Dropout(0.2)(x))
    x = layers.Concatenate()([x, skip])
    return keras.Model(image, layers.Conv3D(outputs, 1, activation=last)(x))


class Gate(layers.Layer):
    def build(self, shape):
        self.gain = self.add_weight(shape=(), initializer="ones")
        self.unused = self.add_weight(shape=(2, 2))

    def call(self, x):
        return x * ops.sigmoid(self.gain * x)


def gated(channels, outputs):
    """Has a layer of its own and a Lambda, and no declared input."""
    steps = [layers.Conv3D(6, 3, padding="same"), Gate(), layers.Lambda(lambda x: 2 * x)]
    return keras.Sequential([*steps, layers.Conv3D(outputs, 1)])


def careless(terms):
    """Heeds neither the weights nor what is unknown."""
    entropy = -terms.target * ops.log(terms.probability)
    return ops.mean(entropy) + ops.mean(ops.square(ops.sigmoid(terms.logits) - terms.target))
