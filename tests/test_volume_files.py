"""Reading volumes in every release, layout and orientation, and refusing invalid ones."""

import gzip
import json
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
from helpers import compute_dice, read_voxels, run_cli
from nibabel.orientations import axcodes2ornt, io_orientation, ornt_transform
from scipy import ndimage

import btseg
from btseg.core.case import MODALITIES
from btseg.data.dataset import find_cases, load_scan
from btseg.data.discovery import discover_cases
from btseg.data.modality_checks import validate_modalities
from btseg.data.phantoms import generate_phantom_volume
from btseg.data.skull import has_skull
from btseg.io.nifti import write_volume
from btseg.utils.files import read_csv

IMAGES, LABELS = generate_phantom_volume(patient=100)
AFFINE = nib.affines.from_matvec(np.diag([-5.0, -5, 5]), [12.3456, 200.1234, -7])
VOXEL_ML = 0.125
ROLES = ("t1", "t1ce", "t2", "flair", "seg")
ROLES_2023 = ("t1n", "t1c", "t2w", "t2f", "seg")
# The file's values for background, oedema, core and enhancing tumour.
FILE_VALUES = {"2018": [0, 2, 1, 4], "2023": [0, 2, 1, 3], "decathlon": [0, 1, 2, 3], "ped2024": [0, 4, 2, 1]}


def encode_labels(release, labels=LABELS):
    return np.array(FILE_VALUES[release], np.uint8)[labels]


def save_volume(path, volume):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(volume.T, AFFINE), path)


def write_case(directory, pattern="c_{}.nii.gz", roles=ROLES, mask=None, images=IMAGES, transform=None):
    """Write a file for each role. `transform(role, file)` returns the file to save, or None to omit it."""
    directory.mkdir(parents=True, exist_ok=True)
    for role, volume in zip(roles, (*images, encode_labels("2018") if mask is None else mask)):
        file = nib.Nifti1Image(volume.T, AFFINE)
        if transform is not None:
            file = transform(role, file)
        if file is not None:
            nib.save(file, directory / pattern.format(role))
    return directory


def reorient_file(file, axis_codes):
    return file.as_reoriented(ornt_transform(io_orientation(file.affine), axcodes2ornt(axis_codes)))


def make_voxel_transform(function, roles=ROLES):
    def transform_voxels(role, file):
        return nib.Nifti1Image(function(np.asarray(file.dataobj)), file.affine) if role in roles else file

    return transform_voxels


def make_mask_translation(offset_mm):
    translation = nib.affines.from_matvec(np.eye(3), [offset_mm, 0, 0])
    return lambda role, file: nib.Nifti1Image(file.dataobj, translation @ file.affine) if role == "seg" else file


def make_unit_transform(scale, unit="unknown"):
    def scale_affine(role, file):
        scaled_file = nib.Nifti1Image(file.dataobj, np.diag([scale, scale, scale, 1]) @ file.affine)
        scaled_file.header.set_xyzt_units(unit)
        return scaled_file

    return scale_affine


def make_case_writer(transform):
    return lambda directory: write_case(directory, transform=transform)


def store_with_slope(role, file):
    return nib.Nifti1Image(file.get_fdata(), file.affine, dtype=np.int16)  # nibabel chooses a slope and an intercept


def write_decathlon_case(directory, channel_order=(3, 0, 1, 2)):
    save_volume(directory / "imagesTr/BRATS_001.nii.gz", IMAGES[list(channel_order)].astype(np.float32))
    save_volume(directory / "labelsTr/BRATS_001.nii.gz", LABELS)
    for subdirectory in ("imagesTr", "labelsTr"):
        (directory / subdirectory / "._BRATS_001.nii.gz").write_text("resource fork")
    names = [("T1w", "t1gd", "T2w", "FLAIR")[index] for index in channel_order]
    labels = {0: "background", 1: "edema", 2: "non-enhancing tumor", 3: "enhancing tumour"}
    (directory / "dataset.json").write_text(json.dumps({"modality": dict(enumerate(names)), "labels": labels}))


def write_nnunet_case(directory, is_stacked=True, **description):
    if is_stacked:
        save_volume(directory / "imagesTr/case01.nii.gz", IMAGES)
    else:
        for index, image in enumerate(IMAGES):
            save_volume(directory / f"imagesTr/case01_{index:04}.nii.gz", image)
    save_volume(directory / "labelsTr/case01.nii.gz", encode_labels("2023"))
    defaults = {
        "channel_names": dict(enumerate(["T1", "T1ce", "T2", "FLAIR"])),
        "labels": {"background": 0, "necrotic": 1, "edema": 2, "enhancing": 3},
    }
    (directory / "dataset.json").write_text(json.dumps(defaults | description))
    return directory


def write_nnunet_region_case(directory):
    regions = {"background": 0, "whole_tumor": [1, 2, 3], "tumor_core": [1, 3], "enhancing_tumor": [3]}
    write_nnunet_case(directory, is_stacked=False, labels=regions)


def write_kaggle_case(directory):
    case_directory = write_case(directory / "BraTS20_Training_355", "BraTS20_Training_355_{}.nii")
    (case_directory / "BraTS20_Training_355_seg.nii").rename(case_directory / "W39_1998.09.19_Segm.nii")


def write_2023_case(directory, name="BraTS-GLI-00000-001", mask=None):
    write_case(directory / name, name + "-{}.nii.gz", ROLES_2023, encode_labels("2023") if mask is None else mask)


def write_custom_case(directory):
    write_case(directory / "Zoë 1", "{}.nii", ("T1", "T1Gd", "T2", "T2_FLAIR", "mask"))


def write_uncompressed_gz_case(directory):
    for path in write_case(directory).iterdir():
        path.write_bytes(gzip.decompress(path.read_bytes()))


def write_compressed_nii_case(directory):
    for path in list(write_case(directory).iterdir()):
        path.rename(path.with_suffix(""))


LONG_NAME = "n" * 240  # the FLAIR file's name has 253 characters
LAYOUTS = {  # the writer, the case's name, and its release
    "kaggle": (write_kaggle_case, "BraTS20_Training_355", "2018"),
    "2023": (write_2023_case, "BraTS-GLI-00000-001", "2023"),
    "decathlon": (write_decathlon_case, "BRATS_001", "decathlon"),
    "decathlon reordered": (lambda directory: write_decathlon_case(directory, (2, 3, 1, 0)), "BRATS_001", "decathlon"),
    "nnU-Net stacked": (write_nnunet_case, "case01", "2023"),
    "nnU-Net regions": (write_nnunet_region_case, "case01", "2023"),
    "custom": (write_custom_case, "Zoë 1", "2018"),
    "RAS": (make_case_writer(lambda role, file: reorient_file(file, "RAS")), "c", "2018"),
    "sagittal": (make_case_writer(lambda role, file: reorient_file(file, "AIR")), "c", "2018"),
    "trailing axis": (make_case_writer(make_voxel_transform(lambda voxels: voxels[..., None])), "c", "2018"),
    "floats": (make_case_writer(make_voxel_transform(np.float64)), "c", "2018"),
    "scaled": (make_case_writer(store_with_slope), "c", "2018"),
    "rounded affine": (make_case_writer(make_mask_translation(0.004)), "c", "2018"),
    "declared meters": (make_case_writer(make_unit_transform(0.001, "meter")), "c", "2018"),
    "uncompressed gz": (write_uncompressed_gz_case, "c", "2018"),
    "compressed nii": (write_compressed_nii_case, "c", "2018"),
    "long name": (lambda directory: write_case(directory, LONG_NAME + "_{}.nii.gz"), LONG_NAME, "2018"),
}


@pytest.fixture(scope="module")
def reference_prediction(volume_run, tmp_path_factory):
    """The prediction for the default layout, in btseg's labels and the file's axis order."""
    output_directory = tmp_path_factory.mktemp("reference")
    btseg.predict(write_case(tmp_path_factory.mktemp("case")), output_directory, volume_run)
    labels = np.array([0, 2, 1, 0, 3])[read_voxels(output_directory / "c.nii.gz")]
    assert compute_dice(labels > 0, LABELS.T > 0) > 0.7
    assert set(np.unique(labels)) == {0, 1, 2, 3}
    return labels


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_give_equal_scans(tmp_path, layout):
    write_layout, name, _ = LAYOUTS[layout]
    write_layout(tmp_path)
    (case,) = find_cases(tmp_path)
    scan = load_scan(case)
    assert case.name == name
    assert np.array_equal(scan.mask, LABELS)
    assert np.allclose(scan.image, IMAGES, atol=0.1)
    assert scan.spacing == (5, 5, 5)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_give_equal_predictions_on_their_own_grids(tmp_path, volume_run, reference_prediction, layout):
    write_layout, name, release = LAYOUTS[layout]
    write_layout(tmp_path / "in")
    (case,) = find_cases(tmp_path / "in")
    (row,) = btseg.predict(tmp_path / "in", tmp_path / "out", volume_run)
    prediction = nib.load(tmp_path / "out" / f"{name}.nii.gz")
    content = case.source.read_bytes()
    source = nib.Nifti1Image.from_bytes(gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content)
    assert prediction.shape == source.shape[:3]
    assert np.array_equal(prediction.affine, source.affine)
    lps_voxels = np.asarray(reorient_file(prediction, "LPS").dataobj)
    for label in (1, 2, 3):
        assert compute_dice(lps_voxels == FILE_VALUES[release][label], reference_prediction == label) > 0.99
    assert row["ml_wt"] == pytest.approx(np.count_nonzero(reference_prediction) * VOXEL_ML, rel=0.01)
    scores = btseg.evaluate(tmp_path / "out", tmp_path / "in", tmp_path / "scores")["scores"]
    assert scores["dice_tc"]["mean"] == pytest.approx(compute_dice(reference_prediction > 1, LABELS.T > 1), abs=0.01)


def test_prediction_is_independent_of_voxel_size(tmp_path, volume_run, reference_prediction):
    def upsample_file(role, file):
        voxels = np.asarray(file.dataobj).repeat(2, axis=0).repeat(3, axis=2)
        return nib.Nifti1Image(voxels, file.affine @ np.diag([1 / 2, 1, 1 / 3, 1]))

    (row,) = btseg.predict(write_case(tmp_path / "in", transform=upsample_file), tmp_path / "out", volume_run)
    assert compute_dice(read_voxels(tmp_path / "out/c.nii.gz")[::2, :, ::3] > 0, reference_prediction > 0) > 0.93
    assert row["ml_wt"] == pytest.approx(np.count_nonzero(reference_prediction) * VOXEL_ML, rel=0.08)


def test_nifti_2_is_read(tmp_path):
    (case,) = find_cases(write_case(tmp_path, transform=lambda role, file: nib.Nifti2Image(file.dataobj, file.affine)))
    assert np.array_equal(load_scan(case).mask, LABELS)


def test_repeat_visit_has_the_same_patient(tmp_path):
    for name in ("BraTS-GLI-00000-000", "BraTS-GLI-00000-001", "BraTS-GLI-00002-000"):
        write_2023_case(tmp_path, name)
    assert [case.patient for case in find_cases(tmp_path)] == ["BraTS-GLI-00000", "BraTS-GLI-00000", "BraTS-GLI-00002"]


def test_directory_names_the_case_if_filenames_have_no_id(tmp_path):
    for name in ("anna", "ben"):
        write_case(tmp_path / name, "scan_{}.nii.gz")
    write_case(tmp_path / "cleo", "{}.nii", ("pre_t1", "post_t1ce", "ax_t2", "ax_flair", "my_seg"))
    assert [(case.name, len(case.images)) for case in find_cases(tmp_path)] == [("anna", 4), ("ben", 4), ("cleo", 4)]
    assert any("cleo is ax_flair.nii, ax_t2.nii" in note for note in btseg.check(tmp_path).notes)


def test_flat_mask_directory_takes_its_label_scheme_from_filenames(tmp_path):
    save_volume(tmp_path / "truth/BraTS-GLI-00001-000-seg.nii", encode_labels("2023"))
    save_volume(tmp_path / "predicted/BraTS-GLI-00001-000.nii", encode_labels("2023"))
    btseg.evaluate(tmp_path / "predicted", tmp_path / "truth", tmp_path / "out")
    (row,) = read_csv(tmp_path / "out/scores.csv")
    assert float(row["dice_et"]) == 1
    assert float(row["true_size_tc"]) == (LABELS > 1).sum() * VOXEL_ML


@pytest.mark.parametrize("release", ["brats2023", "brats-ped2024", "0=background 7=core 8=enhancing 9=edema"])
def test_written_mask_records_its_label_scheme(tmp_path, release):
    (case,) = find_cases(write_case(tmp_path / "in"))
    write_volume(tmp_path / "BRATS_001.nii.gz", LABELS, load_scan(case).header, release)
    (written_case,), _ = discover_cases([tmp_path / "BRATS_001.nii.gz"])
    assert np.array_equal(load_scan(written_case, ()).mask, LABELS)


@pytest.mark.parametrize(
    "description, cause",
    [
        ({"labels": {"background": 0, "anterior": 1}}, "has unknown labels (2, 3)"),
        ({"labels": {"background": 1, "anterior": 2}}, "the background has the values [1]"),
        ({"labels": ["background", "edema"]}, "expected labels as names and integer values"),
        ({"channel_names": {"0": "MRI"}}, "has 4 channels, expected ['mri']"),
        ({"channel_names": dict(enumerate(["T1", "T1w", "T2", "FLAIR"]))}, "expected distinct names"),
        ({"channel_names": dict(enumerate(["T1", "T2"]))}, "has 4 channels"),
    ],
)
def test_uninterpretable_dataset_json_is_refused(tmp_path, description, cause):
    problems = btseg.check(write_nnunet_case(tmp_path, **description)).problems
    assert sum(cause in problem for problem in problems) == 1


def test_resection_cavity_is_outside_all_regions(tmp_path):
    write_2023_case(tmp_path, "BraTS-GLI-02063-100", np.where(LABELS == 2, np.uint8(4), encode_labels("2023")))
    (case,) = find_cases(tmp_path)
    assert np.array_equal(load_scan(case).mask, np.where(LABELS == 2, 0, LABELS))


LABELS_WITHOUT_EDEMA = np.where(LABELS == 1, 0, LABELS)


@pytest.mark.parametrize(
    "directory_name, release",
    [("ASNR-MICCAI-BraTS2023-PED-Challenge-TrainingData", "2023"), ("BraTS-PEDs2024_Training", "ped2024")],
)
def test_pediatric_labels_follow_the_year_in_the_directory_name(tmp_path, directory_name, release):
    write_2023_case(tmp_path / directory_name, "BraTS-PED-00001-000", encode_labels(release, LABELS_WITHOUT_EDEMA))
    (case,) = find_cases(tmp_path)
    assert np.array_equal(load_scan(case).mask, LABELS_WITHOUT_EDEMA)


def test_pediatric_labels_are_ambiguous_until_a_mask_has_label_4(tmp_path):
    write_2023_case(tmp_path, "BraTS-PED-00001-000", encode_labels("ped2024", LABELS_WITHOUT_EDEMA))
    (problem,) = btseg.check(tmp_path).problems
    assert "has ambiguous labels" in problem
    write_2023_case(tmp_path, "BraTS-PED-00002-000", encode_labels("ped2024"))
    first_case, second_case = find_cases(tmp_path)
    assert np.array_equal(load_scan(first_case).mask, LABELS_WITHOUT_EDEMA)
    assert np.array_equal(load_scan(second_case).mask, LABELS)


@pytest.mark.parametrize("value", [1, 255])
def test_binary_masks_give_one_region(tmp_path, value):
    write_case(tmp_path, "case01_{}.nii.gz", mask=np.zeros_like(LABELS))
    write_case(tmp_path, "case02_{}.nii.gz", mask=(LABELS > 0) * np.uint8(value))
    _, case = find_cases(tmp_path)
    assert case.schema.column_suffixes == ("",)
    assert case.schema.labels[1].value == value
    assert np.array_equal(load_scan(case).mask, LABELS > 0)


def test_single_label_mask_is_read_if_other_masks_have_more(tmp_path):
    write_case(tmp_path, "case01_{}.nii.gz", mask=(LABELS > 0).astype(np.uint8))
    write_case(tmp_path, "case02_{}.nii.gz")
    assert np.array_equal(load_scan(find_cases(tmp_path)[0]).mask, np.where(LABELS > 0, 2, 0))


@pytest.mark.parametrize("is_stacked", [False, True])
def test_tumor_free_volume_has_an_empty_mask(tmp_path, is_stacked):
    if is_stacked:
        save_volume(tmp_path / "healthy/imagesTr/case01.nii.gz", IMAGES[[3, 0, 1, 2]])
    else:
        write_case(tmp_path / "healthy", roles=MODALITIES)
    (case,) = find_cases(tmp_path / "healthy")
    assert np.array_equal(load_scan(case).mask, np.zeros_like(LABELS))
    assert np.array_equal(load_scan(replace(case, images={}), ()).mask, np.zeros_like(LABELS))


def add_scalp(volume, spacing=5):
    distance_mm = ndimage.distance_transform_edt(volume == 0, spacing)
    is_scalp = (distance_mm > 5) & (distance_mm <= 11)
    return np.where(is_scalp, np.percentile(volume[volume > 0], 90), volume).astype(np.float32)


def write_truncated_case(directory):
    path = write_case(directory) / "c_t2.nii.gz"
    path.write_bytes(path.read_bytes()[:4000])


def write_oversized_case(directory):
    header = nib.Nifti1Header()
    header.set_data_shape((2000, 2000, 2000))
    (write_case(directory) / "c_t1.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(4)))


def write_bad_checksum_case(directory):
    path = write_case(directory) / "c_flair.nii.gz"
    content = bytearray(gzip.compress(gzip.decompress(path.read_bytes()), compresslevel=0))
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def replace_high_values_with_nan(volume):
    return np.where(volume > 800, np.nan, volume)


INVALID_CASES = {
    "missing": (make_case_writer(lambda role, file: None if role == "t2" else file), "no t2"),
    "zero": (make_case_writer(make_voxel_transform(np.zeros_like, ["flair"])), "flair image is constant"),
    "flat": (
        make_case_writer(make_voxel_transform(lambda volume: np.sign(volume) * 7, ["t1"])),
        "t1 image is constant",
    ),
    "nan": (make_case_writer(make_voxel_transform(replace_high_values_with_nan, ["t1ce"])), "NaN"),
    "truncated": (write_truncated_case, "cannot be read"),
    "oversized": (write_oversized_case, "limit"),
    "unnamed": (lambda directory: write_case(directory, "{}.nii", ["series7"]), "end in its modality"),
    "checksum": (write_bad_checksum_case, "CRC check failed"),
    "repeated": (lambda directory: write_case(directory, images=IMAGES[[0, 0, 2, 3]]), "t1ce image repeats the t1"),
    "rescaled": (lambda directory: write_case(directory, images=[*IMAGES[:3], IMAGES[2] // 3]), "repeats the t2"),
    "swapped": (lambda directory: write_case(directory, images=IMAGES[[1, 0, 2, 3]]), "seem to be swapped"),
    "meters": (make_case_writer(make_unit_transform(0.001)), "voxel size is 0.005"),
    "micrometers": (make_case_writer(make_unit_transform(1000)), "voxel size is 5e+03"),
}


def test_each_invalid_volume_gets_one_error_and_valid_ones_are_predicted(tmp_path, volume_run):
    for name, (write_invalid_case, _) in INVALID_CASES.items():
        write_invalid_case(tmp_path / "in" / name)
    write_case(tmp_path / "in/valid")
    result = run_cli("predict", tmp_path / "in", "--out", tmp_path / "out", "--model", volume_run, status=1)
    lines = result.stderr.splitlines()
    assert len(lines) == len(INVALID_CASES), result.stderr
    for name, (_, cause) in INVALID_CASES.items():
        (line,) = [line for line in lines if f"/{name}/" in line]
        assert cause in line
    assert [row["case"] for row in read_csv(tmp_path / "out/predictions.csv")] == ["valid"]


@pytest.mark.parametrize("name", ["checksum", "repeated", "rescaled", "swapped", "meters", "micrometers"])
def test_check_reports_invalid_volume(tmp_path, name):
    write_invalid_case, cause = INVALID_CASES[name]
    write_invalid_case(tmp_path)
    (problem,) = btseg.check(tmp_path).problems
    assert cause in problem


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"transform": make_mask_translation(5)}, "c_seg.nii.gz: is on another grid"),
        ({"mask": encode_labels("2023")}, "c_seg.nii.gz: has unknown labels (3)"),
        ({"mask": encode_labels("2018") * 0.6}, "unknown labels (0.6, 1.2, 2.4)"),
    ],
)
def test_check_reports_invalid_mask(tmp_path, options, cause):
    (problem,) = btseg.check(write_case(tmp_path, **options)).problems
    assert cause in problem


def test_skull_is_detected_only_after_adding_scalp_to_real_brains(real_data_directory):
    for case in find_cases(real_data_directory / "brats2018-original"):
        scan = load_scan(case)
        assert scan.image.shape == (4, 155, 240, 240)
        assert not has_skull(scan)
    scan = load_scan(case, ("t1",))
    scan.image[0] = add_scalp(scan.image[0], spacing=1)
    assert has_skull(scan, ("t1",))


@pytest.mark.slow
def test_real_cases_have_no_problems_or_notes(brats_directory):
    report = btseg.check(brats_directory)
    assert (len(report.cases), report.problems, report.notes) == (38, [], [])


@pytest.mark.slow
def test_swapped_contrast_is_detected_in_real_cases(brats_directory):
    detected_count = 0
    for case in find_cases(brats_directory):
        scan = load_scan(replace(case, mask=None), ("t1", "t1ce"))
        try:
            validate_modalities(case, scan, ("t1ce", "t1"))
        except btseg.BtsegError:
            detected_count += 1
    assert detected_count >= 37
