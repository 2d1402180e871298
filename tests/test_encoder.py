"""The pretrained encoders: their weights are loaded correctly, they train, and only they need network access."""

import os

import numpy as np
import pytest
from helpers import TINY_RECIPE, build_set_arguments, run_cli

import btseg
from btseg.backend import import_keras
from btseg.model.encoders import ENCODERS, download_pretrained_weights, load_encoder_weights
from btseg.utils.files import read_csv

pytestmark = pytest.mark.slow


def compute_pytorch_features(images, weights):
    """Run either encoder as timm does, inferring its layers from the names and shapes of `weights`."""
    import torch
    from torch.nn import functional

    weights = {name: torch.tensor(values) for name, values in weights.items()}
    is_v3 = "blocks.0.0.conv_dw.weight" in weights
    identity = torch.nn.Identity()

    def apply_conv(x, name, stride=1):
        kernel = weights[f"{name}.weight"]
        group_count = x.shape[1] // kernel.shape[1]
        padding = kernel.shape[-1] // 2
        return functional.conv2d(x, kernel, weights.get(f"{name}.bias"), stride, padding, groups=group_count)

    def apply_conv_norm(x, conv_name, norm_name, stride=1, activation=torch.relu):
        if f"{conv_name}.weight" not in weights:
            return x
        statistics = [weights[f"{norm_name}.{name}"] for name in ("running_mean", "running_var", "weight", "bias")]
        return activation(functional.batch_norm(apply_conv(x, conv_name, stride), *statistics))

    def apply_v3_block(x, name, stride, activation):
        if name == "blocks.0.0":
            x = apply_conv_norm(x, f"{name}.conv_dw", f"{name}.bn1")
            return apply_conv_norm(x, f"{name}.conv_pw", f"{name}.bn2", activation=identity)
        x = apply_conv_norm(x, f"{name}.conv_pw", f"{name}.bn1", activation=activation)
        x = apply_conv_norm(x, f"{name}.conv_dw", f"{name}.bn2", stride, activation)
        if f"{name}.se.conv_reduce.weight" in weights:
            squeezed = apply_conv(x.mean((2, 3), keepdim=True), f"{name}.se.conv_reduce").relu()
            x = x * functional.hardsigmoid(apply_conv(squeezed, f"{name}.se.conv_expand"))
        return apply_conv_norm(x, f"{name}.conv_pwl", f"{name}.bn3", activation=identity)

    def apply_v4_block(x, name, stride):
        x = apply_conv_norm(x, f"{name}.conv", f"{name}.bn1", stride)
        for layer in ("dw_start", "pw_exp", "dw_mid", "pw_proj"):
            activation = torch.relu if layer in ("pw_exp", "dw_mid") else identity
            layer_stride = stride if layer == "dw_mid" else 1
            x = apply_conv_norm(x, f"{name}.{layer}.conv", f"{name}.{layer}.bn", layer_stride, activation)
        return x

    block_counts = (1, 2, 3, 4, 2, 3) if is_v3 else (2, 2, 6, 6)
    unstrided_stages = (0, 4) if is_v3 else ()
    x = torch.tensor(images).permute(0, 3, 1, 2)
    x = apply_conv_norm(x, "conv_stem", "bn1", stride=2, activation=functional.hardswish if is_v3 else torch.relu)
    features_by_height = {x.shape[2]: x}
    for stage_index, block_count in enumerate(block_counts):
        for block_index in range(block_count):
            name = f"blocks.{stage_index}.{block_index}"
            stride = 2 if block_index == 0 and stage_index not in unstrided_stages else 1
            if is_v3:
                output = apply_v3_block(x, name, stride, torch.relu if stage_index < 3 else functional.hardswish)
            else:
                output = apply_v4_block(x, name, stride)
            is_residual = x.shape == output.shape and (is_v3 or stage_index > 1)
            x = x + output if is_residual else output
        features_by_height[x.shape[2]] = x
    return [features.permute(0, 2, 3, 1).numpy() for features in features_by_height.values()]


@pytest.mark.parametrize(("name", "channel_count"), [*((name, 1) for name in ENCODERS), ("mobilenetv4", 3)])
def test_feature_maps_match_pytorch(name, channel_count):
    pytest.importorskip("torch")
    keras = import_keras()
    weights = download_pretrained_weights(name)
    images = np.random.default_rng(0).normal(size=(2, 64, 96, channel_count)).astype("float32")
    inputs = keras.Input((None, None, channel_count))
    encoder = keras.Model(inputs, ENCODERS[name].build(inputs))
    load_encoder_weights(encoder, weights)
    # The Keras encoder computes what timm's does on the image rotated by 180 degrees.
    rotated_features = compute_pytorch_features(np.flip(images, (1, 2)).repeat(3 // channel_count, axis=3), weights)
    for features, rotated in zip(encoder.predict_on_batch(images), rotated_features, strict=True):
        expected = np.flip(rotated, (1, 2))
        used_channels, padding_channels = np.split(features, [expected.shape[-1]], axis=-1)
        assert np.allclose(used_channels, expected, atol=1e-3 * np.abs(expected).max())
        assert not padding_channels.any()


def test_pretrained_recipe_learns_volumes_in_three_views(tmp_path, volume_directory):
    metrics = btseg.train(volume_directory, tmp_path, "pretrained", size=64, epochs=6, batch_size=8, stress=True)
    assert metrics["scores"]["dice_wt"]["mean"] > 0.7
    for row in read_csv(tmp_path / "scores.csv"):
        assert float(row["dice_noisy"]) != float(row["dice_wt"])


def test_pretrained_recipe_learns_slices(tmp_path, slice_directory):
    metrics = btseg.train(slice_directory, tmp_path, "pretrained", size=64, epochs=12, batch_size=8)
    assert metrics["scores"]["dice"]["mean"] > 0.5


def test_pretrained_recipe_loss_decreases_on_jax(tmp_path, slice_directory):
    arguments = ["--recipe", "pretrained", *build_set_arguments(size=32, epochs=3, batch_size=8)]
    run_cli("train", slice_directory, "--out", tmp_path, *arguments, env=os.environ | {"KERAS_BACKEND": "jax"})
    losses = [float(row["loss"]) for row in read_csv(tmp_path / "history.csv")]
    assert losses[-1] < losses[0]


def test_offline_training_without_cached_weights_names_the_remedy(tmp_path, slice_directory):
    offline_environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    arguments = ["train", slice_directory, "--out", tmp_path / "run", *build_set_arguments(**TINY_RECIPE)]
    result = run_cli(*arguments, *build_set_arguments(encoder="mobilenetv4"), status=1, env=offline_environment)
    assert "encoder=none" in result.stderr
    run_cli(*arguments, env=offline_environment)
