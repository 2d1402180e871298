"""Prediction, postprocessing and written masks for schemas other than Figshare's and BraTS's."""

import nibabel as nib
import numpy as np
import pytest
from helpers import read_voxels
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from stub_runs import make_band_network, make_stub_run

import btseg
from btseg.config.presets import make_recipe
from btseg.core.schema import COLOR_CHANNELS, Label, build_schema
from btseg.inference.postprocessing import postprocess_labels
from btseg.inference.predictor import compute_region_logits
from btseg.inference.uncertainty import estimate_confidence
from btseg.utils.files import read_csv

TWO_BANDS = make_band_network((0.3, 0.7), (0.7, 2))


def make_organ_schema(channels=("image",), values=(0, 1, 2), names=("liver", "spleen"), regions=None):
    return build_schema(channels, list(map(Label, ("background", *names), values)), regions)


def make_label_indices(shape):
    indices = np.zeros(shape, np.uint8)
    indices[4:12, 4:12] = 1
    indices[20:24, 20:26] = 2
    return indices


@pytest.mark.parametrize("values", [(0, 1, 2), (0, 85, 255), ((0, 0, 0), (255, 0, 0), (0, 0, 255))])
def test_slice_mask_and_table_follow_the_schema(tmp_path, values):
    indices = make_label_indices((32, 32))
    Image.fromarray(indices * 100).save(tmp_path / "scan.png")
    run = make_stub_run(make_organ_schema(values=values), "slice", TWO_BANDS)
    btseg.predict(tmp_path / "scan.png", tmp_path / "out", run)
    mask = Image.open(tmp_path / "out/scan.png")
    assert np.array_equal(mask.convert("RGB") if isinstance(values[0], tuple) else mask, np.array(values)[indices])
    (row,) = read_csv(tmp_path / "out/predictions.csv")
    assert list(row.items())[1:4] == [("pixels", "88"), ("pixels_liver", "64"), ("pixels_spleen", "24")]


@pytest.mark.parametrize(
    ("schema", "network", "expected_sizes"),
    [
        (make_organ_schema(["mri"], (0, 7, 300)), TWO_BANDS, {"ml_liver": 0.128, "ml_spleen": 0.048}),
        (
            make_organ_schema(["mri"], regions={"organ": (1, 2), "lesion": (2,)}),
            make_band_network((0.3, 2), (0.7, 2)),
            {"ml_organ": 0.176, "ml_lesion": 0.048},
        ),
        (make_organ_schema(["mri"], (0, 1), ["liver"]), make_band_network((0.3, 2)), {"ml": 0.176}),
    ],
    ids=["separate", "nested", "binary"],
)
def test_small_organs_in_a_volume_of_any_name_survive_postprocessing(tmp_path, schema, network, expected_sizes):
    indices = make_label_indices((32, 32, 2))
    nib.save(nib.Nifti1Image(indices * 100, np.diag([1, -1, 1, 1])), tmp_path / "patient 7.nii.gz")
    run = make_stub_run(schema, "volume", network, tidy=True)
    (row,) = btseg.predict(tmp_path / "patient 7.nii.gz", tmp_path / "out", run)
    expected_mask = np.take([label.value for label in schema.labels], indices, mode="clip")
    assert np.array_equal(read_voxels(tmp_path / "out/patient 7.nii.gz"), expected_mask)
    assert {key: value for key, value in row.items() if key.startswith("ml")} == pytest.approx(expected_sizes)


@pytest.mark.parametrize(("shape", "spacing"), [((1, 200, 200), None), ((8, 20, 20), (1, 1, 1))])
def test_component_is_judged_by_the_probability_of_its_own_region(shape, spacing):
    schema = make_organ_schema(values=range(4), names=("liver", "spleen", "aorta"))
    logits = np.full((3, *shape), -9, np.float32)
    logits[2, 0, 0, 0] = 9
    expected_labels = schema.decode_regions(logits)
    logits[1, 0, 10:18, 10:18] = 0.1
    labels = postprocess_labels(schema.decode_regions(logits), logits, spacing, schema=schema)
    assert np.array_equal(labels, expected_labels)


@pytest.mark.parametrize(("names", "expected_call_count"), [(("liver", "spleen"), 2), (("left lung", "right lung"), 1)])
def test_flip_tta_is_skipped_for_labels_with_sides(names, expected_call_count):
    batches = []

    def network(images):
        batches.append(images)
        return TWO_BANDS(images)

    run = make_stub_run(make_organ_schema(names=names), "slice", network, mirror=True)
    indices = make_label_indices((32, 32))
    assert np.array_equal(btseg.load_model(run).predict(indices).mask, indices)
    assert len(batches) == expected_call_count


def test_confidence_is_the_mean_over_the_predicted_regions():
    schema = make_organ_schema(values=range(4), names=("liver", "spleen", "aorta"))
    logits = np.full((3, 2000), -12, np.float32)
    logits[0, :1000] = 12
    logits[1, 1000:] = 1e-3  # a probability of 0.5 implies a Dice of 2/3
    assert estimate_confidence(logits, schema.decode_regions(logits), schema) == pytest.approx(5 / 6, abs=1e-3)


def test_blank_color_image_is_not_called_a_head():
    model = btseg.load_model(make_stub_run(make_organ_schema(COLOR_CHANNELS), "slice", TWO_BANDS))
    prediction = model.predict(np.full((8, 8, 3), (200, 0, 50)))
    assert prediction.note == "blank image"
    assert prediction.probabilities.shape == (2, 8, 8)
    assert not prediction.mask.any()


@given(arrays(np.int16, (5, 3), elements=st.integers(-50, 50), unique=True))
def test_class_logits_decode_to_their_highest_class(class_logits):
    schema = make_organ_schema()
    logits = compute_region_logits(class_logits, make_recipe("fast", "slice", schema, network="unet_b"))
    assert np.array_equal(schema.decode_regions(logits.T), class_logits.argmax(axis=-1))
