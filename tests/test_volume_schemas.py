"""The layouts, channels and labels of data sets of volumes."""

import json

import nibabel as nib
import numpy as np
import pytest

import btseg
from btseg import BtsegError
from btseg.config.presets import make_recipe
from btseg.core.case import MODALITIES
from btseg.core.schema import BRATS_SCHEMA
from btseg.data.dataset import find_cases, load_scan
from btseg.data.discovery import discover_cases, discover_masks
from btseg.data.phantom_organs import generate_organ_volume, write_phantom_organs
from btseg.data.phantoms import generate_phantom_volume
from btseg.data.splits import split_cases
from btseg.io.nifti import write_volume

CT, ORGAN_LABELS = generate_organ_volume(size=16)
IMAGES, LABELS = generate_phantom_volume(patient=100, size=32)
LABELS_2018 = np.array([0, 2, 1, 4], np.uint8)[LABELS]
BRAIN_MASK = (IMAGES[0] > 0).astype(np.uint8)


def write_volumes(root, volumes_by_name, voxel_mm=7, **description):
    for name, volume in volumes_by_name.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        nib.save(nib.Nifti1Image(volume.T, np.diag([-voxel_mm, -voxel_mm, voxel_mm, 1])), root / f"{name}.nii.gz")
    if description:
        (root / "dataset.json").write_text(json.dumps(description))
    return root


def name_images(pattern, suffixes):
    return {pattern.format(suffix): image for suffix, image in zip(suffixes, IMAGES)}


@pytest.mark.parametrize(
    "image_name, mask_name",
    [
        ("imagesTr/a{}", "labelsTr/a{}"),
        ("imagesTr/a{}_0000", "labelsTr/a{}"),
        ("imagesTr/amos_000{}", "labelsTr/amos_000{}"),
        ("images/a{}", "masks/a{}"),
        ("a{}", "a{}_seg"),
        ("a{}_ct", "a{}_mask"),
        ("volume-{}", "segmentation-{}"),
        ("case_{}/imaging", "case_{}/segmentation"),
        ("sub-{0}/anat/sub-{0}_T2w", "derivatives/labels/sub-{0}/anat/sub-{0}_dseg"),
    ],
)
def test_single_channel_layouts_take_their_labels_from_the_masks(tmp_path, image_name, mask_name):
    for number in (1, 2):
        write_volumes(tmp_path, {image_name.format(number): CT + number, mask_name.format(number): ORGAN_LABELS})
    cases = find_cases(tmp_path)
    assert len({case.patient for case in cases}) == 2
    for number, case in enumerate(cases, start=1):
        scan = load_scan(case)
        assert case.schema.column_suffixes == ("_label_1", "_label_2")
        assert np.array_equal(scan.image, CT[None] + number)
        assert np.array_equal(scan.mask, ORGAN_LABELS)


def test_decathlon_task_with_two_channels_is_read_as_declared(tmp_path):
    volumes = {"imagesTr/a": np.stack([CT, -CT]), "labelsTr/a": ORGAN_LABELS, "imagesTs/b": np.stack([CT, -CT])}
    write_volumes(tmp_path, volumes, modality={0: "T2", 1: "ADC"}, labels={0: "background", 1: "PZ", 2: "TZ"})
    report = btseg.check(tmp_path)
    assert "channels: t2, adc\nlabels: PZ (1), TZ (2)" in str(report)
    assert (report.problems, report.notes) == ([], ["1 cases are published without a mask, and are not used: b"])
    assert np.array_equal(load_scan(report.cases[0], ("adc",)).image[0], -CT)


@pytest.mark.parametrize(
    "regions, is_nested",
    [
        ({"tumor": 2, "kidney": [1, 2, 3], "masses": [2, 3]}, True),
        ({"a": [1, 2], "b": [2, 3]}, False),
        ({"a": 1, "b": 2, "c": 3, "ignore": 4}, False),
    ],
)
def test_nnunet_regions_cover_their_declared_values(tmp_path, regions, is_nested):
    volumes = {"imagesTr/a_0000": IMAGES[0], "labelsTr/a": LABELS}
    write_volumes(tmp_path, volumes, channel_names={0: "CT"}, labels={"background": 0, **regions})
    (case,) = find_cases(tmp_path)
    scan = load_scan(case)
    assert case.schema.is_nested == is_nested
    for region, mask in zip(case.schema.regions, case.schema.encode_regions(scan.mask)):
        assert np.array_equal(mask, np.isin(LABELS, regions[region.title]))
    write_volume(tmp_path / "written.nii", scan.mask, scan.header, case.release, case.schema)
    assert np.array_equal(np.asarray(nib.load(tmp_path / "written.nii").dataobj).T, LABELS)


def test_label_in_only_the_last_mask_is_found_and_written(tmp_path):
    rare_labels = np.array([0, 1, 2000], np.int16)[ORGAN_LABELS]
    write_volumes(tmp_path, {"a1_ct": CT, "a1_seg": ORGAN_LABELS % 2, "a2_ct": CT, "a2_seg": rare_labels})
    _, case = find_cases(tmp_path)
    scan = load_scan(case)
    write_volume(tmp_path / "written.nii", scan.mask, scan.header, case.release, case.schema)
    assert np.array_equal(np.asarray(nib.load(tmp_path / "written.nii").dataobj).T, rare_labels)


def test_upenn_prefers_corrected_masks_and_joins_visits(tmp_path):
    for name in ("UPENN-GBM-00001_11", "UPENN-GBM-00001_21", "UPENN-GBM-00002_11", "UPENN-GBM-00002_21"):
        write_volumes(tmp_path, name_images(f"images_structural/{name}/{name}_{{}}", ["T1", "T1GD", "T2", "FLAIR"]))
    volumes = {
        "images_structural_unstripped/UPENN-GBM-00001_11/UPENN-GBM-00001_11_T1_unstripped": IMAGES[0],
        "automated_segm/UPENN-GBM-00001_11_automated_approx_segm": BRAIN_MASK,
        "images_segm/UPENN-GBM-00001_11_segm": LABELS_2018,
        "images_segm/UPENN-GBM-00001_21_segm": LABELS_2018,
        "automated_segm/UPENN-GBM-00002_11_automated_approx_segm": LABELS_2018,
    }
    cases = find_cases(write_volumes(tmp_path, volumes))
    assert [case.patient for case in cases] == ["UPENN-GBM-00001", "UPENN-GBM-00001", "UPENN-GBM-00002"]
    for case in cases:
        assert case.schema == BRATS_SCHEMA
        assert np.array_equal(load_scan(case).mask, LABELS)


def test_ucsf_uses_the_tumor_mask_and_names_other_files(tmp_path):
    for name in ("UCSF-PDGM-0429", "UCSF-PDGM-0429_FU003d"):
        pattern = f"{name}_nifti/{name}_{{}}"
        volumes = name_images(pattern, ["T1", "T1c", "T2", "FLAIR"]) | name_images(pattern, ["ADC", "T1_bias"])
        volumes[pattern.format("tumor_segmentation")] = LABELS_2018
        volumes[pattern.format("brain_segmentation")] = BRAIN_MASK
        write_volumes(tmp_path, volumes)
    report = btseg.check(tmp_path)
    assert report.problems == []
    assert [case.patient for case in report.cases] == ["UCSF-PDGM-0429"] * 2
    assert "UCSF-PDGM-0429_brain_segmentation.nii.gz" in str(report)
    scan = load_scan(report.cases[1])
    assert np.array_equal(scan.image, IMAGES)
    assert np.array_equal(scan.mask, LABELS)


def test_bids_sessions_are_one_patient(tmp_path):
    for session in (1, 2):
        pattern = f"sub-a/ses-{session}/anat/sub-a_ses-{session}_{{}}"
        volumes = name_images(pattern, ["run-1_T1w", "ce-gad_T1w", "T2w", "FLAIR"])
        volumes[pattern.format("run-2_T1w")] = IMAGES[2]
        volumes[pattern.format("bold")] = IMAGES
        volumes["derivatives/manual/" + pattern.format("desc-tumor_dseg")] = LABELS_2018
        volumes["derivatives/prep/" + pattern.format("desc-brain_mask")] = BRAIN_MASK
        volumes["derivatives/prep/" + pattern.format("desc-preproc_T1w")] = IMAGES[2]
        write_volumes(tmp_path, volumes)
    cases = find_cases(tmp_path)
    assert [(case.name, case.patient) for case in cases] == [("sub-a_ses-1", "sub-a"), ("sub-a_ses-2", "sub-a")]
    scan = load_scan(cases[0])
    assert np.array_equal(scan.image, IMAGES)
    assert np.array_equal(scan.mask, LABELS)


def test_meningioma_radiotherapy_has_one_channel_and_one_region(tmp_path):
    name = "BraTS-MEN-RT-0002-1"
    (case,) = find_cases(write_volumes(tmp_path / name, {f"{name}_t1c": IMAGES[1], f"{name}_gtv": np.sign(LABELS)}))
    assert (case.patient, case.schema.channels, case.schema.column_suffixes) == ("BraTS-MEN-RT-0002", ("t1ce",), ("",))


def test_meningioma_with_only_enhancing_tumor_has_the_brats_regions(tmp_path):
    volumes = name_images("BraTS-MEN-00004-000-{}", ["t1n", "t1c", "t2w", "t2f"])
    (case,) = find_cases(write_volumes(tmp_path, volumes | {"BraTS-MEN-00004-000-seg": 3 * np.sign(LABELS)}))
    assert case.schema == BRATS_SCHEMA
    assert np.array_equal(load_scan(case).mask, 3 * np.sign(LABELS))


def test_brats_values_with_fewer_modalities_have_the_brats_regions(tmp_path):
    (case,) = find_cases(write_volumes(tmp_path, {"a_flair": IMAGES[3], "a_seg": LABELS_2018}))
    assert (case.schema.is_brats, case.schema.channels) == (True, ("flair",))


@pytest.mark.parametrize("name", ["c01", "c01_adc", "c01_brain_mask", "brain_mask"])
def test_file_of_unknown_role_is_named_and_is_not_the_mask(tmp_path, name):
    report = btseg.check(write_volumes(tmp_path, name_images("c01_{}", MODALITIES) | {name: BRAIN_MASK}))
    assert [case.mask for case in report.cases] == [None]
    assert f"unknown role or a preferred version, and are not used: {name}.nii.gz" in report.notes[0]


def test_lone_file_of_unknown_role_is_an_error(tmp_path):
    with pytest.raises(BtsegError, match="series7.nii.gz: has an unknown role"):
        find_cases(write_volumes(tmp_path, {"series7": CT}))


@pytest.mark.parametrize(
    "name, case_name", [("new", "new"), ("new_0000", "new"), ("new_ct", "new"), ("new_image", "new")]
)
def test_single_channel_model_reads_a_file_of_any_name(tmp_path, name, case_name):
    schema = find_cases(write_phantom_organs(tmp_path / "data", "volume", 1, 16))[0].schema
    (case,), errors = discover_cases([write_volumes(tmp_path / "in", {name: CT})], False, schema)
    assert (case.name, errors) == (case_name, [])
    assert np.array_equal(load_scan(case).image[0], CT)


def test_numbered_files_are_not_guessed_to_be_brats_modalities(tmp_path):
    cases, errors = discover_cases([write_volumes(tmp_path, name_images("a_{:04}", range(4)))], False, BRATS_SCHEMA)
    assert cases == []
    assert len(errors) == 4


@pytest.mark.parametrize("mask, expected", [(LABELS_2018, ("_wt", "_tc", "_et")), (np.sign(LABELS), ("",))])
def test_plain_directory_of_masks_has_a_schema(tmp_path, mask, expected):
    cases, errors = discover_masks([write_volumes(tmp_path, {"a1": mask, "a2": mask})])
    assert ([case.name for case in cases], errors) == (["a1", "a2"], [])
    assert cases[0].schema.column_suffixes == expected


def test_head_rules_do_not_apply_to_other_organs(tmp_path):
    report = btseg.check(write_volumes(tmp_path, {"mouse_ct": CT, "mouse_seg": ORGAN_LABELS}, voxel_mm=0.05))
    assert (report.problems, report.notes) == ([], [])


def test_data_sets_with_different_channels_are_refused(tmp_path):
    write_volumes(tmp_path / "a", {"a_ct": CT, "a_seg": ORGAN_LABELS})
    write_volumes(tmp_path / "b", {"b_t2": CT, "b_seg": ORGAN_LABELS})
    with pytest.raises(BtsegError, match="channels: ct.*channels: t2|channels: t2.*channels: ct"):
        find_cases([tmp_path / "a", tmp_path / "b"])


def test_train_patients_limits_only_the_training_set(tmp_path):
    cases = find_cases(write_phantom_organs(tmp_path, "volume", 10, 16))
    full_split, *limited_splits = (
        split_cases(cases, make_recipe("fast", "volume", cases[0].schema, train_patients=count))
        for count in (None, 4, 2)
    )
    assert limited_splits[1].items() < limited_splits[0].items() < full_split.items()
    assert sorted(limited_splits[1].values()) == ["test", "test", "train", "train", "val", "val"]


def test_real_hippocampus_is_read_as_published(real_data_directory):
    cases = find_cases(real_data_directory / "hippocampus")
    assert len(cases) == 260
    assert (cases[0].schema.channels, cases[0].schema.column_suffixes) == (("mri",), ("_anterior", "_posterior"))
    assert np.unique(load_scan(cases[0]).mask).tolist() == [0, 1, 2]
