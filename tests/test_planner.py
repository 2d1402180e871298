"""The planner's rules, and preprocessing, losses, networks and augmentation under any schema."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from btseg.augmentation.copy_paste import paste_tumor
from btseg.augmentation.transforms import TRANSFORMS, build_augmentation_pipeline
from btseg.config.presets import make_recipe
from btseg.config.recipe import RECIPE_KEYS, Recipe
from btseg.core.case import Case
from btseg.core.scan import Scan
from btseg.core.schema import COLOR_CHANNELS, Label, build_schema
from btseg.data.dataset import find_cases
from btseg.data.phantom_organs import write_phantom_organs
from btseg.data.splits import split_cases
from btseg.errors import BtsegError
from btseg.losses import make_loss
from btseg.model.unet import build_model
from btseg.preprocessing import fingerprint, planner
from btseg.preprocessing.fingerprint import DatasetFingerprint
from btseg.preprocessing.pipeline import CropRegion, crop_labels, preprocess_scan
from btseg.preprocessing.planes import merge_views, preprocess_views
from btseg.preprocessing.planner import describe_plan, plan_recipe

SMALL_CROP = DatasetFingerprint((35, 50, 35), (1, 1, 1), 0.02, 0.98, 0.02, 0.08, 0.4)
THICK_SLICES = replace(SMALL_CROP, shape=(20, 320, 320), spacing=(4, 0.6, 0.6))
PHOTOGRAPH = DatasetFingerprint((1, 530, 620), (1, 1, 1), 0.6, 0.85, 0, 0.11, 0)
HEAD = DatasetFingerprint((1, 256, 256), (1, 1, 1), 0.98, 0.4, 0, 0.025, 0.65)
SEQUENCES = ("pre_contrast", "flair", "post_contrast")


def make_schema(channels, *label_names):
    return build_schema(channels, [Label(name, index) for index, name in enumerate(["background", *label_names])])


def plan_for(monkeypatch, name, measurements, schema, **overrides):
    monkeypatch.setattr(planner, "compute_fingerprint", lambda cases, channels: measurements)
    kind = "slice" if measurements.shape[0] == 1 else "volume"
    return plan_recipe(name, [Case("1", kind, schema=schema)], overrides)


@pytest.fixture(scope="module")
def ct_cases(tmp_path_factory):
    directory = tmp_path_factory.mktemp("planner") / "organs"
    write_phantom_organs(directory, "volume")
    return find_cases(directory)


@pytest.mark.parametrize("name", ["fast", "pretrained"])
def test_figshare_and_brats_keep_the_preset(name, slice_directory, volume_directory):
    for directory in (slice_directory, volume_directory):
        cases = find_cases(directory)
        recipe = plan_recipe(name, cases, {"epochs": 2})
        assert recipe == make_recipe(name, cases[0].kind, cases[0].schema, epochs=2)
        assert describe_plan(recipe, {"epochs": 2}) == ""


@pytest.mark.parametrize(
    ("name", "measurements", "schema", "expected"),
    [
        (
            "fast",
            SMALL_CROP,
            make_schema(["mri"], "Anterior", "Posterior"),
            {"size": 96, "views": 3, "framing": "pad", "mask_background": False, "mirror": False},
        ),
        (
            "pretrained",
            SMALL_CROP,
            make_schema(["mri"], "left kidney", "right kidney"),
            {"views": 2, "mirror": False, "augment": ("affine", "contrast", "bias", "gamma", "lowres")},
        ),
        ("pretrained", THICK_SLICES, make_schema(["t2"], "gland"), {"views": 1, "size": 192, "threshold": 0.5}),
        ("fast", replace(THICK_SLICES, labeled_fraction=0.001), make_schema(["t2"], "lesion"), {"size": 320}),
        (
            "fast",
            replace(THICK_SLICES, blank_border_fraction=1, blank_label_fraction=0.3),
            make_schema(["t2"], "airway"),
            {"framing": "head", "mask_background": False},
        ),
        (
            "pretrained",
            PHOTOGRAPH,
            make_schema(COLOR_CHANNELS, "polyp"),
            {"framing": "stretch", "imagenet_scale": True, "paste": 0, "healthy_half": 0, "loss": ("bce", "dice")},
        ),
        (
            "fast",
            replace(PHOTOGRAPH, shape=(1, 300, 600), blank_border_fraction=0.1),
            make_schema(["image"], "lesion"),
            {"framing": "pad", "imagenet_scale": False, "paste_empty": 0},
        ),
        (
            "pretrained",
            HEAD,
            make_schema(SEQUENCES, "tumor"),
            {"framing": "head", "dice_over": "batch", "empty_share": 0.5, "paste": 0.1, "paste_empty": 0},
        ),
        ("pretrained", HEAD, make_schema(COLOR_CHANNELS, "tumor"), {"framing": "head", "imagenet_scale": False}),
        ("paper-a", PHOTOGRAPH, make_schema(COLOR_CHANNELS, "polyp"), {"size": 256, "imagenet_scale": False}),
    ],
)
def test_plan_fits_the_data(monkeypatch, name, measurements, schema, expected):
    recipe = plan_for(monkeypatch, name, measurements, schema)
    assert recipe.model_dump(include=set(expected)) == expected


@pytest.mark.parametrize(
    "overrides", [{"size": 48, "views": 1}, {"split": "slice"}, {"augment": ("flip",)}, {"encoder": "mobilenetv4"}]
)
def test_overrides_take_precedence_over_the_plan(monkeypatch, overrides):
    recipe = plan_for(monkeypatch, "fast", SMALL_CROP, make_schema(["mri"], "left", "right"), **overrides)
    assert recipe.model_dump(include=set(overrides)) == overrides


def test_focal_parameters_keep_the_focal_loss(monkeypatch):
    assert "focal" in plan_for(monkeypatch, "pretrained", PHOTOGRAPH, make_schema(COLOR_CHANNELS, "a"), alpha=2).loss


def test_plan_round_trips_through_json_and_its_description(ct_cases):
    recipe = plan_recipe("fast", ct_cases, {})
    values = recipe.model_dump(mode="json")
    assert Recipe(**values) == recipe
    assert plan_recipe("fast", ct_cases, {key: values[key] for key in RECIPE_KEYS}) == recipe
    printed_values = dict(word.split("=") for word in describe_plan(recipe, {}).split())
    assert make_recipe("fast", "volume", recipe.data_schema, **printed_values) == recipe


def test_resumed_run_keeps_its_stored_choices(ct_cases):
    stored_recipe = plan_recipe("fast", ct_cases, {"size": 128, "ct_window": "-5,5"})
    assert plan_recipe("fast", ct_cases, {}, stored_recipe.model_dump(mode="json")) == stored_recipe


def test_ct_window_covers_the_labels_of_the_training_set_only(ct_cases, monkeypatch):
    recipe = plan_recipe("fast", ct_cases, {})
    split_by_case = split_cases(ct_cases, recipe)
    original_load = fingerprint.load_registered_scan

    def load_with_shifted_held_out_cases(case, channels):
        scan = original_load(case, channels)
        return scan if split_by_case[case.name] == "train" else replace(scan, image=scan.image + 500)

    monkeypatch.setattr(fingerprint, "load_registered_scan", load_with_shifted_held_out_cases)
    assert plan_recipe("fast", ct_cases, {}).ct_window == recipe.ct_window
    scan = original_load(ct_cases[0], ("ct",))
    assert recipe.ct_window[0] < np.median(scan.image[0][scan.mask > 0]) < recipe.ct_window[1]


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"modalities": "flare"}, "did you mean 'flair'"),
        ({"ct_window": "0,80"}, "needs volumes with a channel ct"),
        ({"imagenet_scale": True}, "needs colour images"),
        ({"augment": "color"}, "needs the channels red"),
        ({"subsets": True, "checkpoint": "best"}, "set subsets=false"),
    ],
)
def test_key_that_does_not_suit_the_data_is_rejected(overrides, expected_message):
    with pytest.raises(BtsegError, match=expected_message):
        make_recipe("fast", "volume", **overrides)


def test_modalities_select_the_channels_of_a_slice():
    schema = make_schema(SEQUENCES, "tumor")
    assert make_recipe("fast", "slice", schema).input_channels == SEQUENCES
    assert make_recipe("fast", "slice", schema, modalities="FLAIR").input_channels == ("flair",)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(seed=st.integers(0, 1000), size=st.sampled_from([4, 7, 12, 32]), mask_rule=st.sampled_from(["half", "any"]))
def test_resizing_never_invents_a_label(seed, size, mask_rule):
    mask = np.random.default_rng(seed).choice(np.array([0, 1, 3], np.uint8), (1, 12, 12))
    scan = Scan(np.ones((1, 1, 12, 12), np.float32), mask, schema=make_schema(["image"], "a", "b", "c"))
    labels = crop_labels(scan, 0, CropRegion(range(12), range(12), size), mask_rule)
    assert set(np.unique(labels)) <= {0, 1, 3}
    if size == 12:
        assert np.array_equal(labels, mask[0])


def test_perfect_logits_restore_separate_labels_that_are_as_dark_as_the_corners():
    schema = make_schema(["mri"], "a", "b")
    mask = np.zeros((16, 24, 12), np.uint8)
    mask[4:12, 4:10, 2:8] = 1
    mask[4:12, 10:18, 2:8] = 2
    image = np.zeros(mask.shape, np.float32)
    image[1:-1, 1:-1, 1:-1] = np.random.default_rng(0).uniform(1, 2, (14, 22, 10))
    image[mask == 1] = 0
    scan = Scan(image[None], mask, spacing=(1, 1, 1), schema=schema)
    recipe = make_recipe("fast", "volume", schema, size=48, views=3, framing="pad", mask_background=False)
    views = preprocess_views(scan, recipe)
    regions = np.moveaxis(schema.encode_regions(np.concatenate([view.labels for view in views])), 0, -1)
    logits = merge_views(regions - np.float32(0.5), views, scan)
    assert np.array_equal(schema.decode_regions(logits), mask)


def test_imagenet_scale_keeps_a_colour_cast():
    schema = make_schema(COLOR_CHANNELS, "polyp")
    image = np.random.default_rng(0).uniform(0, 0.1, (3, 1, 16, 16)).astype(np.float32)
    image[2] += 0.8
    recipe = make_recipe("fast", "slice", schema, size=16, framing="stretch", imagenet_scale=True)
    means = preprocess_scan(Scan(image, schema=schema), recipe).images.mean(axis=(0, 1, 2), dtype=np.float32)
    assert means == pytest.approx([(0.05 - 0.485) / 0.229, (0.05 - 0.456) / 0.224, (0.85 - 0.406) / 0.225], abs=0.03)


def test_loss_is_zero_only_for_the_schemas_regions():
    schema = make_schema(["mri"], "a", "b")
    labels = np.array([0, 1, 2, 2], np.uint8).reshape(1, 2, 2, 1)
    separate_logits = np.where(labels == [1, 2], 30, -30).astype(np.float32)
    nested_logits = np.where(labels > [0, 1], 30, -30).astype(np.float32)
    compute_loss = make_loss(make_recipe("fast", "volume", schema))
    assert np.allclose(compute_loss(labels, separate_logits), 0, atol=1e-5)
    assert np.array(compute_loss(labels, nested_logits)) > 1


@pytest.mark.parametrize(("network", "expected_count"), [("compact", 4), ("unet_b", 5)])
def test_model_follows_the_schema(network, expected_count):
    schema = make_schema(["t2", "adc"], "a", "b", "c", "d")
    model = build_model(make_recipe("fast", "volume", schema, network=network, width=1, size=16))
    assert model.input.shape[-1] == 2
    assert model.outputs[0].shape[-1] == expected_count


@pytest.mark.parametrize("channel_count", [1, 2, 3, 6])
def test_augmentation_keeps_any_channels_and_labels(channel_count):
    rng = np.random.default_rng(0)
    image = rng.random((32, 32, channel_count), np.float32) + 10 * np.arange(channel_count, dtype=np.float32)
    labels = np.zeros((32, 32), np.uint8)
    labels[8:20, 8:20] = 1
    names = [name for name in TRANSFORMS if name != "color" or channel_count == 3]
    augment = build_augmentation_pipeline(names, seed=0)
    for _ in range(20):
        pasted_image, pasted_labels = paste_tumor((image, labels), (image[..., ::-1].copy(), 2 * labels), rng)
        assert (pasted_labels[labels > 0] == 1).all()
        assert np.abs(pasted_image - image).max() < 2  # each channel is matched to the host's own level
        new_image, new_labels = augment(pasted_image, pasted_labels)
        assert new_image.shape == image.shape
        assert set(np.unique(new_labels)) <= {0, 1, 2}
