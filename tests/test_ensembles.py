"""Ensembles, the decision threshold and the probability maps."""

import shutil
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
from helpers import read_voxels
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.special import expit
from stub_runs import make_band_network, make_stub_run

import btseg
from btseg.core.schema import BINARY_SLICE_SCHEMA, BRATS_SCHEMA, Label, build_schema
from btseg.data.phantoms import generate_phantom_slice, write_phantom_volumes
from btseg.inference.ensemble import open_ensemble
from btseg.runs.run_directory import get_shipped_run
from btseg.utils.files import write_json
from btseg.webapp.examples import SLICE_EXAMPLES

RAMP = np.linspace(0, 1, 32 * 32, dtype=np.float32).reshape(32, 32)


def make_constant_run(logit, **options):
    return make_stub_run(BINARY_SLICE_SCHEMA, "slice", lambda images: np.full_like(images, logit), **options)


def make_classifier_run(probabilities, class_names, mask_logit=3):
    def network(images):
        return [np.full_like(images, mask_logit), np.tile(np.log(probabilities), (len(images), 1))]

    return make_stub_run(BINARY_SLICE_SCHEMA, "slice", network, class_names=class_names)


@pytest.fixture(scope="module")
def phantom_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("phantom") / "scan.png"
    Image.fromarray(generate_phantom_slice(SLICE_EXAMPLES["Phantom slice 1"].patient, size=256)[0]).save(path)
    return path


@given(st.lists(st.tuples(st.floats(-6, 6), st.sampled_from([32, 48])), min_size=1, max_size=4))
def test_ensemble_averages_logits_whatever_the_input_sizes(members):
    runs = [make_constant_run(logit, size=size) for logit, size in members]
    probabilities = btseg.load_model(runs).predict(RAMP).probabilities
    np.testing.assert_allclose(probabilities, expit(np.mean([logit for logit, _ in members])), atol=1e-5)


def test_thresholds_of_the_runs_do_not_change_the_probabilities():
    model = btseg.load_model([make_constant_run(1, threshold=0.2), make_constant_run(-2, threshold=0.5)])
    prediction = model.predict(RAMP)
    np.testing.assert_allclose(prediction.probabilities, expit(-0.5), atol=1e-5)
    assert model.threshold == pytest.approx(1 / 3)
    assert prediction.mask.all()


def test_each_run_gets_its_own_modalities():
    received_channel_counts = []

    def network(images):
        received_channel_counts.append(images.shape[-1])
        return np.repeat(images[..., -1:], 3, axis=-1)

    runs = [make_stub_run(BRATS_SCHEMA, "volume", network, modalities=names) for names in ("flair", "t2+flair")]
    model = btseg.load_model(runs)
    volumes = dict(zip(("t2", "flair"), np.random.default_rng(0).random((2, 4, 32, 32))))
    expected = btseg.load_model(runs[0]).predict(volumes).probabilities
    assert model.input_channels == ("flair", "t2")
    np.testing.assert_allclose(model.predict(volumes).probabilities, expected, atol=0.05)
    assert set(received_channel_counts) == {1, 2}


def test_tumor_types_are_averaged_by_name():
    runs = [
        make_classifier_run([0.09, 0.81, 0.1], ("glioma", "meningioma", "none")),
        make_classifier_run([0.2, 0.8], ("meningioma", "glioma")),
        make_constant_run(3),
    ]
    prediction = btseg.load_model(runs).predict(RAMP)
    assert prediction.tumor_type == "meningioma"
    assert prediction.type_probability == pytest.approx(0.6)


@pytest.mark.parametrize(
    "schema",
    [
        replace(BINARY_SLICE_SCHEMA, channels=("red", "green", "blue")),
        build_schema(["image"], [Label("background", 0), Label("liver", 255)]),
        build_schema(["image"], [Label("background", 0), Label("tumor", 1), Label("cyst", 2)]),
    ],
    ids=["channels", "names", "labels"],
)
def test_different_schemas_are_refused(schema):
    with pytest.raises(btseg.BtsegError, match="^other: has another schema"):
        open_ensemble([make_constant_run(0), make_stub_run(schema, "slice", None, name="other")])


@pytest.mark.parametrize(
    ("source", "message"),
    [([], "empty list"), (3, "type int"), (None, "type NoneType"), (["slice", "volume"], "of one kind")],
)
def test_invalid_model_source_is_refused(source, message):
    with pytest.raises(btseg.BtsegError, match=message):
        btseg.load_model(source)


def test_crossvalidate_directory_is_an_ensemble_of_all_its_folds(tmp_path, phantom_path):
    directory = tmp_path / "folds"
    shipped_directory = get_shipped_run("slice").directory.path
    shutil.copytree(shipped_directory, directory / "fold-1")
    write_json(directory / ".btseg.json", {"command": "crossvalidate", "runs": ["fold-1", "fold-2"]})
    with pytest.raises(btseg.BtsegError, match=r"unfinished folds \(fold-2\)"):
        btseg.load_model(directory)

    shutil.copytree(shipped_directory, directory / "fold-2")
    assert len(open_ensemble(directory).runs) == 2
    btseg.predict(phantom_path, tmp_path / "ensemble", directory)
    btseg.predict(phantom_path, tmp_path / "single")
    assert (tmp_path / "ensemble/scan.png").read_bytes() == (tmp_path / "single/scan.png").read_bytes()
    btseg.predict(phantom_path, tmp_path / "ensemble", [directory / "fold-2", directory / "fold-1"])
    with pytest.raises(btseg.BtsegError, match="a different job"):
        btseg.predict(phantom_path, tmp_path / "ensemble", directory / "fold-1")


@given(st.floats(0.01, 0.99))
def test_mask_is_where_the_probability_exceeds_the_threshold(threshold):
    model = btseg.load_model(make_stub_run(BINARY_SLICE_SCHEMA, "slice", make_band_network((0.5, 2)), threshold=0.3))
    probabilities = model.predict(RAMP).probabilities[0]
    prediction = model.predict(RAMP, threshold=threshold)
    np.testing.assert_allclose(prediction.probabilities[0], probabilities, atol=1e-5)
    is_decisive = np.abs(probabilities - threshold) > 1e-5
    assert np.array_equal(prediction.mask[is_decisive], probabilities[is_decisive] > threshold)


def test_higher_threshold_is_not_overruled_by_the_presence_head():
    model = btseg.load_model(make_classifier_run([0.99, 0.01], ("glioma", "none"), mask_logit=-1))
    assert model.predict(RAMP).mask.any()
    assert not model.predict(RAMP, threshold=0.9).mask.any()


@pytest.mark.parametrize("threshold", [0, 1, -0.1, 50, float("nan"), "0.5", True])
def test_invalid_threshold_is_refused_before_anything_is_written(tmp_path, phantom_path, threshold):
    with pytest.raises(btseg.BtsegError, match="^threshold is .*expected a probability"):
        btseg.predict(phantom_path, tmp_path / "out", threshold=threshold)
    assert not (tmp_path / "out").exists()


def test_output_directory_of_another_threshold_is_refused(tmp_path, phantom_path):
    (low_row,) = btseg.predict(phantom_path, tmp_path / "low", threshold=0.05)
    (high_row,) = btseg.predict(phantom_path, tmp_path / "high", threshold=np.float32(0.95))
    assert low_row["pixels"] > high_row["pixels"] > 0
    with pytest.raises(btseg.BtsegError, match="threshold is 0.05 there and None here"):
        btseg.predict(phantom_path, tmp_path / "low")


def test_slice_probabilities_are_written_and_deleted_with_their_mask(tmp_path, phantom_path):
    btseg.predict(phantom_path, tmp_path, probabilities=True)
    expected = btseg.load_model("slice").predict(np.asarray(Image.open(phantom_path))).probabilities
    probabilities = np.load(tmp_path / "probabilities/scan.npy")
    assert probabilities.dtype == np.float32
    np.testing.assert_array_equal(probabilities, expected)
    btseg.predict(phantom_path, tmp_path)
    assert not (tmp_path / "probabilities/scan.npy").exists()


def test_volume_probabilities_are_on_the_grid_of_the_mask_and_are_not_scored(tmp_path):
    data_directory = write_phantom_volumes(tmp_path / "data", patient_count=1)
    run = make_stub_run(BRATS_SCHEMA, "volume", make_band_network((0.5, 2), (0.7, 2), (0.9, 2), channel_index=3))
    btseg.predict(data_directory, tmp_path / "out", run, probabilities=True)
    mask_path = tmp_path / "out/Phantom_000.nii.gz"
    probability_path = tmp_path / "out/probabilities/Phantom_000.nii.gz"
    mask = read_voxels(mask_path)
    assert mask.any()
    assert read_voxels(probability_path).shape == (*mask.shape, 3)
    assert np.array_equal(read_voxels(probability_path)[..., 0] > run.recipe.threshold, mask > 0)
    assert np.array_equal(nib.load(probability_path).affine, nib.load(mask_path).affine)
    assert btseg.evaluate(tmp_path / "out", data_directory, tmp_path / "scores")["cases"] == 1
