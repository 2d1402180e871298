"""`init_from`: the architecture, the transfer of weights, and the patients that stay out of the score."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT
from PIL import Image

import btseg
from btseg.config.presets import RECIPES, make_recipe
from btseg.config.recipe import RECIPE_KEYS
from btseg.core.case import Source
from btseg.core.schema import COLOR_CHANNELS, Label, build_schema
from btseg.data.dataset import find_cases
from btseg.data.phantom_organs import write_phantom_organs
from btseg.data.provenance import SeenCase, describe_seen_cases, find_seen_cases, read_provenance
from btseg.data.splits import split_cases
from btseg.model.unet import build_model
from btseg.runs.run_directory import RunDirectory, build_run_signature, get_shipped_run, open_run
from btseg.training.fine_tuning import adapt_input_kernel, list_weighted_layers, transfer_weights
from btseg.training.planning import plan_run
from btseg.training.provenance import exclude_seen_test_cases, read_seen_cases
from btseg.utils.files import read_json, write_csv, write_json

STORED_RUN = ROOT / "tests/stored/release-0.2/slice-run"


@pytest.fixture(scope="module")
def cases(slice_directory):
    return find_cases(slice_directory)


@pytest.fixture(scope="module")
def source():
    return open_run(STORED_RUN)


def copy_source(directory, seen_cases):
    """Return a copy of the stored run that claims to have been trained on `seen_cases`."""
    run = open_run(shutil.copytree(STORED_RUN, directory / "source"))
    write_csv(run.directory.provenance_path, [seen_case.to_row() for seen_case in describe_seen_cases(seen_cases)])
    return run


def list_patients(cases, split_by_case, split_name):
    return sorted({case.patient for case in cases if split_by_case.get(case.name) == split_name})


def test_recipe_takes_the_architecture_of_its_source(tmp_path, cases):
    run_directory = RunDirectory(tmp_path)
    recipe = plan_run("fast", cases, {"init_from": "shipped"}, run_directory)
    assert (recipe.encoder, recipe.size) == ("mobilenetv3", 192)
    assert plan_run("fast", cases, recipe.model_dump(include=set(RECIPE_KEYS)), run_directory) == recipe
    assert (
        plan_run("pretrained", cases, {"init_from": STORED_RUN, "deep_supervision": 0}, run_directory).drop_blocks == 0
    )


@pytest.mark.parametrize(
    "overrides, expected_message",
    [
        ({"width": 4}, "width=4.*has width=16"),
        ({"size": 96}, "size=96 gives the network 5 stages.*has 6"),
        ({"init_from": "missing"}, "init_from: missing: is not a run"),
    ],
)
def test_unusable_source_is_rejected(tmp_path, cases, overrides, expected_message):
    with pytest.raises(btseg.BtsegError, match=expected_message):
        plan_run("fast", cases, {"init_from": "shipped"} | overrides, RunDirectory(tmp_path))


def test_started_run_keeps_its_values_when_a_preset_changes(tmp_path, cases, monkeypatch):
    run_directory = RunDirectory(tmp_path)
    recipe = plan_run("fast", cases, {"width": 4}, run_directory)
    write_json(run_directory.recipe_path, build_run_signature(recipe, cases, run_directory) | {"overrides": ["width"]})
    monkeypatch.setitem(RECIPES["fast"], "slice", {"learning_rate": 1})
    assert plan_run("fast", cases, {"width": 4}, run_directory) == recipe
    assert plan_run("fast", cases, {}, run_directory).width != 4


def test_same_schema_transfers_every_weight(source):
    recipe = source.recipe.model_copy(update={"dropout": 0.3})
    class_names = ("none", *reversed(source.class_names))
    model = build_model(recipe, len(class_names))
    transfer_weights(source, model, recipe, class_names)
    images = np.random.default_rng(0).normal(size=(1, recipe.size, recipe.size, 1)).astype("float32")
    mask_logits, type_logits = model(images)
    expected_mask_logits, expected_type_logits = source.inference_model.predict_on_batch(images)
    np.testing.assert_allclose(mask_logits, expected_mask_logits, atol=1e-3)
    np.testing.assert_allclose(np.asarray(type_logits)[:, :0:-1], expected_type_logits, atol=1e-3)


def test_other_schema_gets_adapted_input_and_new_output_layers(source):
    schema = build_schema(COLOR_CHANNELS, [Label("background", 0), Label("polyp", 1)])
    recipe = make_recipe("fast", "slice", schema, size=source.recipe.size, width=source.recipe.width)
    model = build_model(recipe)
    first_layer, *hidden_layers, last_layer = list_weighted_layers(model.outputs[0])
    initial_output_weights = last_layer.get_weights()
    transfer_weights(source, model, recipe, ())
    source_first_layer, *source_hidden_layers, _ = list_weighted_layers(source.keras_model.outputs[0])
    summed_kernel = first_layer.get_weights()[0].sum(axis=2, keepdims=True)
    np.testing.assert_allclose(summed_kernel, source_first_layer.get_weights()[0], atol=1e-6)
    for layer, source_layer in zip(hidden_layers, source_hidden_layers, strict=True):
        np.testing.assert_equal(layer.get_weights(), source_layer.get_weights())
    np.testing.assert_equal(last_layer.get_weights(), initial_output_weights)


def test_input_filters_follow_their_channel_names():
    kernel = np.array([1.0, 2, 4]).reshape(1, 1, 3, 1)
    adapted_kernel = adapt_input_kernel(kernel, ["t1", "t2", "flair"], ["flair", "adc", "dwi"])
    assert adapted_kernel.ravel().tolist() == [4, 1.5, 1.5]


def test_renamed_and_reencoded_copy_reveals_its_patient(tmp_path, cases):
    Image.open(cases[0].source.path).resize((100, 100)).save(tmp_path / "copy.jpg", quality=80)
    copy = replace(cases[0], name="copy", patient=None, images={"image": Source(tmp_path / "copy.jpg")})
    expected_names = {case.name for case in cases if case.patient == cases[0].patient}
    assert find_seen_cases(cases, describe_seen_cases([copy])) == expected_names


@pytest.mark.parametrize("patient", ["TCGA_DU_5849", "tcga-du-5849", "TCGA_DU_5849_19950405"])
def test_shipped_model_has_seen_the_patients_of_its_tumor_free_slices(cases, patient):
    lgg_cases = [replace(cases[0], patient=patient), replace(cases[-1], patient="TCGA_DU_5852")]
    assert find_seen_cases(lgg_cases, read_seen_cases(get_shipped_run("slice"))) == {cases[0].name}


def test_names_are_compared_only_without_hashes_and_patient_ids(cases):
    assert find_seen_cases(cases[:1], [SeenCase(cases[0].name, "", "")])
    assert not find_seen_cases(cases[:1], [SeenCase(cases[0].name, "another patient", "")])
    assert not find_seen_cases(cases[:1], [SeenCase(cases[0].name, "", "0" * 64)])


def test_malformed_provenance_is_rejected(tmp_path):
    write_csv(tmp_path / "provenance.csv", [SeenCase("1", "", "1.2E+63").to_row()])
    with pytest.raises(btseg.BtsegError, match="provenance.csv: image_hash is '1.2E"):
        read_provenance(tmp_path / "provenance.csv")


def test_seen_test_patient_is_omitted_and_other_sets_are_unchanged(tmp_path, cases):
    recipe = make_recipe()
    split_by_case = split_cases(cases, recipe)
    seen_patient = list_patients(cases, split_by_case, "test")[0]
    seen_cases = [case for case in cases if case.patient == seen_patient]
    new_split, excluded_names = exclude_seen_test_cases(cases, recipe, split_by_case, copy_source(tmp_path, seen_cases))
    assert set(excluded_names) == {case.name for case in seen_cases}
    assert new_split == {name: part for name, part in split_by_case.items() if name not in excluded_names}


def test_wholly_seen_test_set_is_exchanged_unless_it_is_a_given_fold(tmp_path, cases):
    split_by_case = split_cases(cases, make_recipe())
    unseen_patients = list_patients(cases, split_by_case, "train")[:2]
    source = copy_source(tmp_path, [case for case in cases if case.patient not in unseen_patients])
    new_split, _ = exclude_seen_test_cases(cases, make_recipe(), split_by_case, source)
    assert list_patients(cases, new_split, "test") == unseen_patients
    assert set(unseen_patients).isdisjoint(list_patients(cases, new_split, "train"))
    with pytest.raises(btseg.BtsegError, match="none can be scored"):
        exclude_seen_test_cases(cases, make_recipe(fold=1), split_by_case, source)


def test_exchange_does_not_separate_the_copies_of_an_image(tmp_path, cases):
    test_case, val_case, train_case = list({case.patient: case for case in cases}.values())[:3]
    copy = replace(val_case, name="copy", patient="another")
    split_by_case = {test_case.name: "test", val_case.name: "val", copy.name: "val", train_case.name: "train"}
    source = copy_source(tmp_path, [test_case])
    new_split, _ = exclude_seen_test_cases(
        [test_case, val_case, copy, train_case], make_recipe(), split_by_case, source
    )
    assert new_split == {test_case.name: "val", val_case.name: "test", train_case.name: "train"}


@pytest.mark.slow
def test_fine_tuning_chain_never_scores_an_ancestors_patients(tmp_path, slice_directory, cases):
    split_by_case = split_cases(cases, make_recipe())
    seen_patient = list_patients(cases, split_by_case, "test")[0]
    seen_cases = [case for case in cases if case.patient == seen_patient]
    ancestor = copy_source(tmp_path, seen_cases)
    organ_directory = write_phantom_organs(tmp_path / "organs", "slice")
    btseg.train(organ_directory, tmp_path / "parent", init_from=ancestor.directory.path, epochs=1)
    assert sum(name.startswith("val_dice_") for name in pd.read_csv(tmp_path / "parent/history.csv")) == 2
    shutil.rmtree(ancestor.directory.path)

    overrides = {"epochs": 1, "checkpoint": "best"}
    metrics = btseg.train(slice_directory, tmp_path / "child", init_from=tmp_path / "parent", **overrides)
    assert set(metrics["training"]["excluded_cases"]) == {case.name for case in seen_cases}
    assert metrics["training"]["best_epoch"] == 1
    assert seen_patient not in set(pd.read_csv(tmp_path / "child/scores.csv", dtype=str)["patient"])
    assert read_json(tmp_path / "child/recipe.json")["init_from_digest"] == open_run(tmp_path / "parent").digest

    moved_parent = (tmp_path / "parent").rename(tmp_path / "moved")
    assert btseg.train(slice_directory, tmp_path / "child", init_from=moved_parent, **overrides) == metrics
    with pytest.raises(btseg.BtsegError, match="different job.*init_from_digest"):
        btseg.train(slice_directory, tmp_path / "child", init_from=STORED_RUN, **overrides)
