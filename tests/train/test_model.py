import keras
import msgspec
import numpy as np
import pytest
import tensorflow as tf

from prep.cohort.network import design_network
from prep.core.resample import Scale
from tests.train.runs import configured
from train import DiceCrossEntropy, build_unet
from train.backend.kernels import (
    MatmulConv3DTranspose,
    PlanewiseConv3D,
    fused_norm_activate,
)
from train.backend.startup import find_backend
from train.config.settings import Stretch
from train.model.layers import Resample, norm_activate
from train.model.loss import sample_losses, supervised_losses
from train.model.unet import LayerTypes, supervision_strides, unet, with_deep_supervision
from train.model.weights import get_weights, model_of, trained_model

RANDOM = np.random.default_rng(0)
NETWORK = msgspec.structs.replace(design_network((32, 32, 8), (1, 1, 3)), filters=2)
LIGHT = msgspec.structs.replace(NETWORK, light=True)
RESIDUAL = msgspec.structs.replace(NETWORK, residual=True)
PLANEWISE = LayerTypes(PlanewiseConv3D, MatmulConv3DTranspose)
MATMUL = LayerTypes(expansion=MatmulConv3DTranspose)


@pytest.mark.parametrize(
    "network",
    [NETWORK, LIGHT, msgspec.structs.replace(LIGHT, residual=True)],
    ids=["full", "light", "residual"],
)
def test_the_output_has_the_inputs_size_whatever_that_is(network):
    model = unet(network, 2, 3)
    assert NETWORK.strides == ((1, 1, 1), (2, 2, 1), (2, 2, 2), (2, 2, 1))
    dynamic = tf.function(model, input_signature=[tf.TensorSpec([None] * 4 + [2])], autograph=False)
    for shape in [(1, 1, 1, 1), (3, 7, 9, 5), (1, 16, 8, 4), (2, 17, 15, 3)]:
        image = RANDOM.normal(size=(*shape, 2)).astype(np.float32)
        assert model(image).shape == (*shape, 3)
        np.testing.assert_allclose(dynamic(image), model(image), atol=1e-3)


@pytest.mark.parametrize("network", [NETWORK, LIGHT], ids=["full", "light"])
@pytest.mark.parametrize("precision", ["float32", "mixed_bfloat16"])
def test_graph_optimisation_keeps_the_padding_of_a_static_odd_size(precision, network):
    model, image = (
        unet(network, 1, 2, precision),
        RANDOM.normal(size=(1, 15, 15, 5, 1)).astype(np.float32),
    )
    np.testing.assert_allclose(tf.function(model, autograph=False)(image), model(image), atol=0.1)


def test_a_saved_model_reloads_with_its_precision(tmp_path):
    model = unet(NETWORK, 1, 2, "mixed_bfloat16")
    model.compile("adam", DiceCrossEntropy())
    model.optimizer.build(model.trainable_variables)
    model.save(tmp_path / "model.keras")
    loaded, image = (
        keras.saving.load_model(tmp_path / "model.keras"),
        RANDOM.normal(size=(1, 9, 8, 3, 1)),
    )
    assert (
        loaded.get_layer("down0a_conv").compute_dtype == "bfloat16"
        and loaded(image).dtype == tf.float32
    )
    np.testing.assert_array_equal(loaded(image), model(image))


def test_deep_supervision_fits_odd_sizes_and_halves_its_weights():
    model = with_deep_supervision(unet(NETWORK, 1, 2), NETWORK)
    strides = supervision_strides(NETWORK)
    levels = tf.nest.flatten(model(RANDOM.normal(size=(1, 9, 11, 3, 1))))
    assert [level.shape for level in levels] == [(1, 9, 11, 3, 2), (1, 5, 6, 3, 2)]
    label = np.ones((1, 9, 11, 3), np.int32)
    each = [
        sample_losses(np.ones(level.shape[:4], np.int32), level, np.ones(level.shape[:4]))
        for level in levels
    ]
    np.testing.assert_allclose(
        supervised_losses(label, levels, strides, label, None),
        (2 * each[0] + each[1]) / 3,
        rtol=1e-5,
    )


def test_the_loss_solved_by_hand():
    label = np.array([0, 0, 0, 1]).reshape(1, 4, 1, 1)
    # Even odds: the entropy is ln 2, and Dice is 2 × 0.5 / (2 + 1).
    assert float(DiceCrossEntropy()(label, np.zeros((1, 4, 1, 1, 2)))) == pytest.approx(
        np.log(2) + 2 / 3, abs=1e-4
    )
    assert float(DiceCrossEntropy()(label, 50.0 * np.eye(2)[label])) == pytest.approx(0, abs=1e-4)
    regions = sample_losses(label, np.zeros((1, 4, 1, 1, 1)), np.ones(label.shape), [[0], [1]])
    assert float(regions[0]) == pytest.approx(np.log(2) + 2 / 3, abs=1e-4)


def test_batch_dice_faults_what_is_invented_in_a_patch_with_no_label():
    label = np.array([1, 1, 0, 0]).reshape(2, 2, 1, 1)
    logits, weight = np.zeros((2, 2, 1, 1, 2)), np.ones(label.shape)
    # Even odds: over the batch, Dice is 2 × 1 / (2 + 2). The second patch alone has none to lose.
    for batch_dice, dice in ((True, [1 / 2, 1 / 2]), (False, [2 / 3, 0])):
        losses = sample_losses(label, logits, weight, None, batch_dice)
        np.testing.assert_allclose(losses, np.log(2) + 1 - np.array(dice), atol=1e-4)


def test_a_residual_block_whose_change_is_zero_passes_its_input_on():
    model = with_deep_supervision(unet(RESIDUAL, 1, 2), RESIDUAL)
    joins = [layer.name[:5] for layer in model.layers if isinstance(layer, keras.layers.Add)]
    assert [joins.count(f"down{stage}") for stage in range(4)] == [1, 3, 4, 6]
    kernel = model.get_layer("down0_residual0b_conv").kernel
    kernel.assign(0 * kernel)
    ends = [model.get_layer(name).output for name in ("down0a_norm", "down0_residual0_join")]
    before, after = keras.Model(model.input, ends)(RANDOM.normal(size=(1, 8, 8, 2, 1)))
    np.testing.assert_array_equal(before, after)


def test_a_stretch_adds_a_windowed_copy_of_its_channel():
    model = unet(LIGHT, 2, 2, stretch=[Stretch(1, -0.6, 0.1)])
    image = np.float32([5, -0.5]).reshape(1, 1, 1, 1, 2)
    shown = np.ravel(model.get_layer("stretch")(image))
    np.testing.assert_allclose(shown, [5, -0.5, np.tanh(1)], atol=1e-5)
    assert model(image).shape == (1, 1, 1, 1, 2)


def test_padding_counts_in_no_loss():
    label, logits = RANDOM.integers(0, 3, (2, 6, 6, 7)), RANDOM.normal(size=(2, 6, 6, 7, 3))
    weight = np.zeros(label.shape)
    weight[..., :3] = 1
    loss = DiceCrossEntropy()
    assert float(loss(label, logits, weight)) == pytest.approx(
        float(loss(label[..., :3], logits[..., :3, :])), rel=1e-5
    )
    assert float(loss(label, logits, 0 * weight)) == 0


def test_float16_survives_a_full_patch_and_large_activations():
    image = (1000 + 300 * RANDOM.normal(size=(1, 48, 48, 48, 1))).astype(np.float32)
    label = np.ones(image.shape[:4], np.int32)
    network = msgspec.structs.replace(design_network((8, 8, 8), (1, 1, 1)), filters=2)
    results = []
    for precision in ("float32", "mixed_float16"):
        model = unet(network, 1, 2, precision)
        with tf.GradientTape() as tape:
            loss = 1024 * DiceCrossEntropy()(label, model(image))
        results.append(
            (
                float(loss),
                np.concatenate(
                    [np.ravel(one) for one in tape.gradient(loss, model.trainable_variables)]
                ),
            )
        )
    (exact_loss, exact), (loss, gradients) = results
    assert loss == pytest.approx(exact_loss, rel=0.01)
    assert np.linalg.norm(gradients - exact) < 0.05 * np.linalg.norm(exact)


@pytest.mark.parametrize("mean", [3, 300])
def test_fused_normalisation_has_the_plain_ones_values_and_gradients(mean):
    inputs = [
        tf.constant(RANDOM.normal(centre, 2, shape), tf.float32)
        for centre, shape in ((mean, (2, 5, 4, 3, 6)), (3, 6), (3, 6))
    ]
    upstream, results = RANDOM.normal(size=inputs[0].shape).astype(np.float32), []
    for function in (norm_activate, fused_norm_activate(find_backend())):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            output = function(*inputs)
        results.append([output, *tape.gradient(output, inputs, tf.constant(upstream))])
    for plain, fused in zip(*results, strict=True):
        np.testing.assert_allclose(fused, plain, atol=3e-5 * mean)


@pytest.mark.parametrize(
    ("network", "precision", "static", "tolerance"),
    [
        (NETWORK, "float32", True, 1e-3),
        (LIGHT, "float32", False, 1e-3),
        (LIGHT, "mixed_bfloat16", True, 0.1),
        (LIGHT, "mixed_float16", True, 0.1),
    ],
)
def test_gradients_by_planes_equal_the_plain_ones(network, precision, static, tolerance):
    image = np.random.default_rng(0).normal(size=(2, 17, 15, 7, 2)).astype(np.float32)
    spec = tf.TensorSpec(image.shape if static else [None] * 4 + [2])

    def traced(model):
        @tf.function(input_signature=[spec], autograph=False)
        def gradients(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.sin(model(x)))
            return tape.gradient(loss, model.trainable_variables)

        operations = {op.type for op in gradients.get_concrete_function().graph.get_operations()}
        return np.concatenate([np.ravel(one) for one in gradients(image)]), operations

    plain, usual_operations = traced(unet(network, 2, 3, precision))
    found, operations = traced(unet(network, 2, 3, precision, layer_types=PLANEWISE))
    assert "Conv3DBackpropFilterV2" in usual_operations - operations
    assert np.linalg.norm(found - plain) < tolerance * np.linalg.norm(plain)


def test_normalisation_does_not_drift_on_a_whole_volume():
    volume = np.random.default_rng(0).standard_normal((1, 224, 224, 160, 2), np.float32) + 3
    found = norm_activate(volume, np.ones(2, np.float32), np.full(2, 10, np.float32))
    moments = [moment(found, axis=(0, 1, 2, 3), dtype=np.float64) for moment in (np.mean, np.std)]
    np.testing.assert_allclose(moments, [[10, 10], [1, 1]], atol=1e-5)


def test_transposed_convolutions_as_matrix_products_give_the_same_logits():
    model, image = unet(NETWORK, 1, 2), RANDOM.normal(size=(2, 17, 15, 7, 1))
    fast = unet(NETWORK, 1, 2, layer_types=MATMUL)
    np.testing.assert_allclose(fast(image), model(image), atol=1e-4)
    dynamic = tf.function(fast, input_signature=[tf.TensorSpec([None] * 4 + [1])], autograph=False)
    np.testing.assert_allclose(dynamic(image.astype(np.float32)), model(image), atol=1e-4)


def assert_survives_saving_and_cloning(model, image, folder):
    model.save(folder / "model.keras")
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    for copy in (keras.saving.load_model(folder / "model.keras"), clone):
        assert list(map(type, copy.layers)) == list(map(type, model.layers))
        np.testing.assert_array_equal(copy(image), model(image))


@pytest.mark.parametrize("layer_types", [PLANEWISE, MATMUL], ids=["planewise", "matmul"])
def test_fast_layers_survive_saving_and_cloning(layer_types, data, tmp_path, monkeypatch):
    monkeypatch.setattr(type(find_backend()), "layer_types", lambda *_, **__: layer_types)
    model = build_unet(data, patch=(8, 8, 4), filters=2, precision="float32")
    assert type(model.get_layer("up0_expand")) is layer_types.expansion
    assert_survives_saving_and_cloning(model, RANDOM.normal(size=(1, 9, 8, 3, 1)), tmp_path)


def test_a_trained_model_at_another_spacing_survives_saving_and_cloning(data, tmp_path):
    config = configured(data)[1]
    settings = msgspec.structs.replace(config.settings, spacing=(0.6, 1.9, 4.0))
    config = msgspec.structs.replace(config, settings=settings)
    model = trained_model(config, get_weights(model_of(config, "float32")))
    assert any(isinstance(layer, Resample) for layer in model.layers)
    assert_survives_saving_and_cloning(model, RANDOM.normal(size=(1, 9, 8, 5, 1)), tmp_path)


@pytest.mark.parametrize(
    ("scale", "thick_axis", "cubic_axes"),
    [
        (Scale((1, 1, 1), (1.9, 0.6, 1)), None, [1]),
        (Scale((1, 1, 5), (0.3, 2.5, 8)), 2, [0]),
        (Scale((6, 1, 1), (4, 1.5, 0.9)), 0, [0, 2]),
    ],
)
def test_a_model_resamples_images_as_training_did(scale, thick_axis, cubic_axes):
    image = RANDOM.normal(size=(13, 30, 7, 2)).astype(np.float16)
    layer = Resample(np.divide(*scale).tolist(), thick_axis, cubic_axes)
    open_sizes = [tf.TensorSpec([None] * 4 + [2])]
    for resample in (lambda x: layer(x, x), tf.function(lambda x: layer(x, x), open_sizes)):
        shown = resample(tf.constant(image[None], tf.float32))[0]
        np.testing.assert_allclose(shown, scale.image(image), atol=3e-3)


def test_resampling_keeps_its_values_in_onnx():
    import onnxruntime
    import tf2onnx

    layer = Resample((1.7, 0.4, 0.6), thick_axis=2, cubic_axes=[0])
    signature = [tf.TensorSpec([None] * 4 + [1], name="image")]
    resample = tf.function(lambda x: layer(x, x), signature, autograph=False)
    graph, _ = tf2onnx.convert.from_function(resample, signature, opset=17)
    image = RANDOM.normal(size=(1, 13, 30, 7, 1)).astype(np.float32)
    (shown,) = onnxruntime.InferenceSession(graph.SerializeToString()).run(None, {"image": image})
    np.testing.assert_allclose(shown, resample(image), atol=1e-4)
