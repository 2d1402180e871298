"""Label maps, the GAN, `btseg synthesize` and the recipe key `synthetic`."""

import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
from helpers import TINY_RECIPE, build_set_arguments, run_cli, snapshot_directory
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import btseg
from btseg.cli import main
from btseg.config.presets import make_recipe
from btseg.config.recipe import Recipe
from btseg.core.case import Source
from btseg.core.schema import COLOR_CHANNELS
from btseg.data.dataset import find_cases, load_scan
from btseg.data.phantom_organs import write_phantom_organs
from btseg.data.phantoms import generate_phantom_slice
from btseg.data.splits import split_cases
from btseg.model.gan import ConditionalGan, build_discriminator, build_generator, keras
from btseg.synthesis import gan_training
from btseg.synthesis.copy_check import measure_copying
from btseg.synthesis.dataset import load_synthetic_cases, prepare_synthetic_cases
from btseg.synthesis.label_maps import LabelMap, compute_tissue_thresholds, deform_label_map, extract_label_map
from btseg.synthesis.settings import GanSettings
from btseg.utils.files import read_csv, read_json

TINY_GAN = {"size": 32, "width": 4, "epochs": 12, "learning_rate": 0.005, "count": 30}


@pytest.fixture(scope="module")
def cases(slice_directory):
    return find_cases(slice_directory)


@pytest.fixture(scope="module")
def generated_directory(slice_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("generated")
    assert main(["synthesize", str(slice_directory), "--out", str(directory), *build_set_arguments(**TINY_GAN)]) == 0
    return directory


def prepare_cases(cases, directory, **overrides):
    recipe = make_recipe(synthetic=str(directory), **overrides)
    return prepare_synthetic_cases(recipe, cases, split_cases(cases, recipe), directory.parent / "unused-run")


def test_tissue_map_hides_the_texture_of_the_tumor():
    pixels, mask = generate_phantom_slice(patient=1, size=64)
    image = pixels[..., None] / 255
    thresholds = compute_tissue_thresholds([image])
    bright_image = np.where(mask[..., None], 1, image)
    first, second = (extract_label_map(item, mask.astype(np.uint8), None, thresholds) for item in (image, bright_image))
    assert np.mean(first.tissues[mask] == second.tissues[mask]) > 0.95
    assert second.brightness == 1


@given(st.integers(0, 1000), st.integers(0, 15), st.integers(0, 15), st.integers(1, 8))
def test_deformation_keeps_the_mask_and_its_label(seed, row, column, side):
    labels = np.zeros((16, 16), np.uint8)
    labels[row : row + side, column : column + side] = 2
    variant = deform_label_map(LabelMap(np.ones_like(labels), labels, "glioma", 0.5), np.random.default_rng(seed))
    assert np.unique(variant.labels).tolist() == [0, 2]
    assert variant.tumor_type == "glioma"


def test_copy_check_finds_planted_copies_only():
    images = [generate_phantom_slice(patient, size=64)[0][..., None] for patient in range(12)]
    noise = np.random.default_rng(0).normal(0, 3, images[0].shape)
    copies = [images[0] + noise, np.fliplr(images[1]) // 2]
    assert measure_copying(copies, images[:8], range(8))["copies"] == 2
    assert measure_copying([*images[8:], np.zeros_like(noise)], images[:8], range(8))["copies"] == 0


def test_each_loss_reaches_only_its_own_network():
    import tensorflow as tf

    rng = np.random.default_rng(0)
    gan = ConditionalGan(build_generator(3, 1, 2), build_discriminator(3, 1, 2))
    gan.generator.set_weights([rng.normal(0, 0.3, weights.shape) for weights in gan.generator.get_weights()])
    with tf.GradientTape(persistent=True) as tape:
        losses = gan([keras.ops.array(rng.random((2, 16, 16, count), np.float32)) for count in (3, 1)])

    def has_gradient(loss_name, network):
        return any(gradient is not None for gradient in tape.gradient(losses[loss_name], network.trainable_variables))

    assert has_gradient("adversarial", gan.generator)
    assert not has_gradient("adversarial", gan.discriminator)
    assert has_gradient("discriminator", gan.discriminator)
    assert not has_gradient("discriminator", gan.generator)


def test_output_is_a_data_set_whose_images_follow_their_masks(generated_directory):
    generated_cases = find_cases(generated_directory)
    scans = [load_scan(case) for case in generated_cases if case.tumor_type != "glioma"]  # a glioma has a dark centre
    contrasts = [scan.image[0][scan.mask > 0].mean() - np.median(scan.image[0, 0, 8:24, 8:24]) for scan in scans]
    assert len(generated_cases) == TINY_GAN["count"]
    assert np.mean(contrasts) > 0.1
    assert read_json(generated_directory / "copy_check.json")["copies"] == 0
    assert "not anonymous" in (generated_directory / "report.html").read_text()


def test_generator_is_trained_on_the_training_set_only(cases, generated_directory):
    expected_names = {name for name, split_name in split_cases(cases, make_recipe()).items() if split_name == "train"}
    assert {row["case"] for row in read_csv(generated_directory / "provenance.csv")} == expected_names
    assert len(prepare_cases(cases, generated_directory)) == TINY_GAN["count"]


def test_finished_directory_is_never_changed(slice_directory, generated_directory):
    snapshot = snapshot_directory(generated_directory)
    btseg.synthesize(slice_directory, generated_directory, **TINY_GAN)
    for overrides in ({"seed": 1}, {"fold": 2}):
        with pytest.raises(btseg.BtsegError, match="different job"):
            btseg.synthesize(slice_directory, generated_directory, **TINY_GAN | overrides)
    assert snapshot_directory(generated_directory) == snapshot


@pytest.mark.parametrize("overrides", [{"fold": 2}, {"split_seed": 1}, {"split": "slice"}], ids=str)
def test_generator_of_another_split_is_refused(cases, generated_directory, overrides):
    with pytest.raises(btseg.BtsegError, match="was trained on the patients of"):
        prepare_cases(cases, generated_directory, **overrides)


def test_seen_patient_is_recognized_by_id_or_by_image(cases, generated_directory, tmp_path):
    seen_name = read_csv(generated_directory / "provenance.csv")[0]["case"]
    seen_case = next(case for case in cases if case.name == seen_name)
    Image.open(seen_case.source.path).resize((128, 128)).save(tmp_path / "copy.jpg", quality=95)
    Image.fromarray(generate_phantom_slice(patient=999)[0]).save(tmp_path / "other.png")
    other_image = replace(seen_case, name="other", images={"image": Source(tmp_path / "other.png")})
    renamed_copy = replace(seen_case, name="copy", patient="new", images={"image": Source(tmp_path / "copy.jpg")})
    for case in (other_image, renamed_copy):
        with pytest.raises(btseg.BtsegError, match=f"such as {case.name}"):
            load_synthetic_cases(generated_directory, [case])
    unseen_case = replace(other_image, patient="new")
    assert len(load_synthetic_cases(generated_directory, [unseen_case])) == TINY_GAN["count"]
    color_case = replace(unseen_case, schema=replace(unseen_case.schema, channels=COLOR_CHANNELS))
    with pytest.raises(btseg.BtsegError, match="has the schema"):
        load_synthetic_cases(generated_directory, [color_case])


def test_unusable_directories_are_refused(cases, slice_directory, generated_directory, tmp_path):
    with pytest.raises(btseg.BtsegError, match="not a directory of btseg synthesize"):
        prepare_cases(cases, slice_directory)
    shutil.copytree(generated_directory, tmp_path / "unfinished", ignore=shutil.ignore_patterns("copy_check.json"))
    with pytest.raises(btseg.BtsegError, match="is unfinished"):
        prepare_cases(cases, tmp_path / "unfinished")
    with pytest.raises(btseg.BtsegError, match="is a generated data set"):
        btseg.train([slice_directory, generated_directory], tmp_path / "run", **TINY_RECIPE)
    with pytest.raises(btseg.BtsegError, match="was trained on the patients of"):
        btseg.train(slice_directory, tmp_path / "run", **TINY_RECIPE, synthetic=generated_directory, fold=3)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("overrides", "expected_text"),
    [
        ({"epoch": 1}, "did you mean 'epochs'"),
        ({"count": 0}, "count=0"),
        ({"size": 50}, "size=50"),
        ({"epochs": 1, "minutes": 1}, "either epochs or minutes"),
        ({"fold": 9}, "no fold 9"),
    ],
)
def test_invalid_key_writes_nothing(slice_directory, tmp_path, overrides, expected_text):
    with pytest.raises(btseg.BtsegError, match=expected_text):
        btseg.synthesize(slice_directory, tmp_path / "out", **overrides)
    assert not (tmp_path / "out").exists()


def test_gan_accepts_every_framing_of_a_recipe():
    assert GanSettings.model_fields["framing"].annotation == Recipe.model_fields["framing"].annotation


def test_volumes_are_refused(volume_directory, tmp_path):
    with pytest.raises(btseg.BtsegError, match="contains volumes"):
        btseg.synthesize(volume_directory, tmp_path / "out")


@pytest.mark.slow
def test_interrupted_training_resumes_from_the_same_state(slice_directory, tmp_path, monkeypatch):
    train_gan_step = gan_training.train_gan_step
    states = []

    def interrupt_once(gan, conditions, images):
        variables = [*gan.optimizer.variables, *gan.trainable_variables]  # the first is the number of steps
        states.append([*(variable.numpy() for variable in variables), conditions, images])
        if len(states) == 15:
            raise KeyboardInterrupt
        return train_gan_step(gan, conditions, images)

    monkeypatch.setattr(gan_training, "train_gan_step", interrupt_once)
    settings = TINY_GAN | {"epochs": 3}
    with pytest.raises(KeyboardInterrupt):
        btseg.synthesize(slice_directory, tmp_path, **settings)
    btseg.synthesize(slice_directory, tmp_path, **settings)
    resumed_step = int(states[15][0])
    assert 0 < resumed_step < 15
    np.testing.assert_equal(states[15], states[resumed_step])
    assert [row["epoch"] for row in read_csv(tmp_path / "history.csv")] == ["1", "2", "3"]
    assert not (tmp_path / "checkpoint.weights.h5").exists()


@pytest.mark.slow
def test_automatic_generator_adds_to_the_training_set_only(tmp_path, capsys):
    data_directory = write_phantom_organs(tmp_path / "data", "slice")
    color_cases = find_cases(data_directory)
    metrics = btseg.train(data_directory, tmp_path / "run", **TINY_RECIPE, synthetic="auto")
    split_rows = [row for row in read_csv(tmp_path / "run/split.csv") if not row["case"].startswith("synthetic/")]
    training_count = sum(row["part"] == "train" for row in split_rows)
    test_names = {row["case"] for row in split_rows if row["part"] == "test"}
    assert f"on {2 * training_count} slices" in capsys.readouterr().out
    assert {row["case"] for row in read_csv(tmp_path / "run/scores.csv")} == test_names
    scans = [load_scan(case) for case in load_synthetic_cases(tmp_path / "run/.synthetic", [])]
    assert {scan.image.shape[0] for scan in scans} == {3}
    assert max(scan.mask.max() for scan in scans) == len(color_cases[0].schema.labels) - 1
    assert btseg.train(data_directory, tmp_path / "run", **TINY_RECIPE, synthetic="auto") == metrics


@pytest.mark.slow
def test_gan_learns_on_jax(slice_directory, tmp_path):
    arguments = ["synthesize", slice_directory, "--out", tmp_path, *build_set_arguments(**TINY_GAN | {"epochs": 4})]
    result = run_cli(*arguments, env=os.environ | {"KERAS_BACKEND": "jax"})
    losses = [float(row["l1_loss"]) for row in read_csv(tmp_path / "history.csv")]
    assert "with jax" in result.stdout
    assert losses[-1] < 0.7 * losses[0]
