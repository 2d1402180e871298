"""DICOM, NRRD and MetaImage files give the arrays of the same scan as NIfTI, or an error that names the cause."""

import gzip
import shutil
import sys
import zipfile

import gdcm
import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from clinical_files import (
    BIRTH_DATE,
    DESCRIPTIONS,
    PATIENT_ID,
    build_datasets,
    build_movement,
    save_datasets,
    write_series,
)
from PIL import Image

import btseg
from btseg.core.case import MODALITIES, Source
from btseg.data.dataset import load_scan
from btseg.data.discovery import discover_cases
from btseg.data.phantoms import generate_phantom_slice, generate_phantom_volume
from btseg.errors import BtsegError
from btseg.io.nifti import load_nifti_as_lps

IMAGES, LABELS = generate_phantom_volume(size=24)
AXIAL_AFFINE = np.diag([-10, -9, 10, 1.0])
OBLIQUE_AFFINE = build_movement((8, -5, 12), (100, 90, -70)) @ AXIAL_AFFINE
AFFINES = {
    "oblique": OBLIQUE_AFFINE,
    "descending": OBLIQUE_AFFINE @ np.diag([1, 1, -1, 1]),
    "sagittal": OBLIQUE_AFFINE[:, [1, 2, 0, 3]],
    "tilted gantry": AXIAL_AFFINE + 2 * np.outer([0, 1, 0, 0], [0, 0, 1, 0]),
}


def find_case(*inputs, **options):
    cases, errors = discover_cases(inputs, read_metadata=False, **options)
    assert errors == []
    (case,) = cases
    return case


def find_error(*inputs, **options):
    _, errors = discover_cases(inputs, read_metadata=False, **options)
    (error,) = errors
    return error


def write_study(directory, descriptions=DESCRIPTIONS, **options):
    for number, (description, voxels) in enumerate(zip(descriptions.values(), IMAGES), start=1):
        write_series(directory / f"SE{number}", voxels, OBLIQUE_AFFINE, description, SeriesNumber=number, **options)
    return directory


def assert_equals_nifti(source, tmp_path, voxels=IMAGES[0], affine=OBLIQUE_AFFINE):
    nib.save(nib.Nifti1Image(voxels.T, affine), tmp_path / "expected.nii")
    expected_voxels, expected_affine, _ = load_nifti_as_lps(Source(tmp_path / "expected.nii"))
    actual_voxels, actual_affine, _ = load_nifti_as_lps(source)
    np.testing.assert_array_equal(actual_voxels, expected_voxels)
    np.testing.assert_allclose(actual_affine, expected_affine, atol=1e-3)


@pytest.mark.parametrize("is_enhanced", [False, True])
@pytest.mark.parametrize("geometry", AFFINES)
def test_dicom_series_equals_nifti(tmp_path, geometry, is_enhanced):
    write_series(tmp_path / "case", IMAGES[0], AFFINES[geometry], "T1", suffix="", is_enhanced=is_enhanced)
    assert_equals_nifti(find_case(tmp_path / "case").images["t1"], tmp_path, affine=AFFINES[geometry])


@pytest.mark.parametrize("syntax", ["JPEGLosslessProcess14_1", "JPEGLSLossless", "JPEG2000Lossless", "RLELossless"])
def test_compressed_dicom_equals_nifti(tmp_path, syntax):
    voxels = IMAGES[0].repeat(2, axis=1).repeat(2, axis=2)
    for path in write_series(tmp_path / "case", voxels, OBLIQUE_AFFINE, "T1"):
        reader = gdcm.ImageReader()
        reader.SetFileName(str(path))
        assert reader.Read()
        compressor = gdcm.ImageChangeTransferSyntax()
        compressor.SetTransferSyntax(gdcm.TransferSyntax(getattr(gdcm.TransferSyntax, syntax)))
        compressor.SetInput(reader.GetImage())
        assert compressor.Change()
        writer = gdcm.ImageWriter()
        writer.SetFileName(str(path))
        writer.SetFile(reader.GetFile())
        writer.SetImage(compressor.GetOutput())
        assert writer.Write()
    assert_equals_nifti(find_case(tmp_path / "case").images["t1"], tmp_path, voxels)


def test_monochrome1_is_inverted(tmp_path):
    write_series(tmp_path / "case", 4095 - IMAGES[0], OBLIQUE_AFFINE, "T1", photometric="MONOCHROME1")
    assert_equals_nifti(find_case(tmp_path / "case").images["t1"], tmp_path)


def test_each_slice_has_its_own_rescaling(tmp_path):
    datasets = build_datasets(IMAGES[0], OBLIQUE_AFFINE, "T1")
    slopes = np.arange(len(datasets)) + 100  # the products exceed 16 bits
    for dataset, slope in zip(datasets, slopes):
        dataset.update({"RescaleSlope": int(slope), "RescaleIntercept": -5})
    save_datasets(datasets, tmp_path / "case")
    expected = (IMAGES[0] * slopes[:, None, None] - 5).astype(np.float32)
    assert_equals_nifti(find_case(tmp_path / "case").images["t1"], tmp_path, expected)


def test_dicom_without_preamble_or_extension_is_read(tmp_path):
    (tmp_path / "case").mkdir()
    for index, dataset in enumerate(build_datasets(IMAGES[0], OBLIQUE_AFFINE, "T1")):
        del dataset.file_meta
        dataset.save_as(tmp_path / "case" / f"1.2.840.{index}", implicit_vr=True, little_endian=True)
    assert_equals_nifti(find_case(tmp_path / "case").images["t1"], tmp_path)


def test_zip_equals_directory_and_a_copy_counts_once(tmp_path):
    directory = write_study(tmp_path / "visit", suffix="")
    archive_path = shutil.make_archive(tmp_path / "visit", "zip", directory)
    with zipfile.ZipFile(archive_path, "a") as archive:
        archive.writestr("__MACOSX/SE1/._IM0000.dcm", "resource fork")
        archive.writestr("README", "Open viewer.exe")
    cases = [find_case(directory), find_case(archive_path), find_case(tmp_path)]
    assert {case.name for case in cases} == {"visit"}
    assert len({case.digest for case in cases}) == 1
    for case in cases:
        np.testing.assert_array_equal(load_scan(case, MODALITIES).image, IMAGES)


def test_digest_covers_every_slice(tmp_path):
    datasets = build_datasets(IMAGES[0], OBLIQUE_AFFINE, "T1")
    paths = save_datasets(datasets, tmp_path)
    digest = find_case(tmp_path).digest
    datasets[7].PixelData = datasets[8].PixelData
    datasets[7].save_as(paths[7], enforce_file_format=True)
    assert find_case(tmp_path).digest != digest


def test_other_series_are_ignored_and_the_later_echo_is_t2(tmp_path):
    write_study(tmp_path, {"t1": "AX T1", "t1ce": "AX T1 +C"})
    write_series(tmp_path / "SE3", IMAGES[0, :3], OBLIQUE_AFFINE, "T1 3-plane")
    write_series(tmp_path / "SE4", IMAGES[0], OBLIQUE_AFFINE, "COR T1 +C", ImageType=["DERIVED", "SECONDARY"])
    write_series(tmp_path / "SE5", IMAGES[0], OBLIQUE_AFFINE, "DWI")
    for voxels, echo_time in ((IMAGES[3], 12), (IMAGES[2], 95)):
        write_series(tmp_path / "SE6", voxels, OBLIQUE_AFFINE, "PD+T2", EchoTime=echo_time, SeriesInstanceUID="1.6")
    np.testing.assert_array_equal(load_scan(find_case(tmp_path), MODALITIES[:3]).image, IMAGES[:3])


def test_ambiguous_study_is_refused_with_the_list_and_an_override_resolves_it(tmp_path):
    write_study(tmp_path, DESCRIPTIONS | {"t1": "COR T1 POST"})
    error = find_error(tmp_path)
    assert "2 volumes could be t1ce" in error
    assert 'series 1 "COR T1 POST" (t1ce), series 2 "AX T1 POST" (t1ce), series 3 "AX T2 FSE" (t2)' in error
    for name in ("1", "cor t1 post", "COR"):
        np.testing.assert_array_equal(load_scan(find_case(tmp_path, sequences={"t1": name}), MODALITIES).image, IMAGES)


def test_check_lists_each_recognized_sequence(tmp_path):
    write_study(tmp_path / "visit")
    nib.save(nib.Nifti1Image(np.array([0, 2, 1, 4], np.uint8)[LABELS.T], OBLIQUE_AFFINE), tmp_path / "visit/seg.nii")
    report = btseg.check(tmp_path)
    assert report.problems == []
    assert 'visit: t1 is series 1 "AX T1 PRE", t1ce is series 2 "AX T1 POST"' in str(report)


def test_studies_are_separate_cases_of_one_patient(tmp_path):
    write_study(tmp_path / "P1" / "baseline", StudyInstanceUID="1.1")
    write_study(tmp_path / "P1" / "followup", StudyInstanceUID="1.2")
    write_study(tmp_path / "P2" / "followup", StudyInstanceUID="1.3", PatientID="other")
    cases, errors = discover_cases([tmp_path], read_metadata=False)
    patients = {case.name: case.patient for case in cases}
    assert errors == []
    assert set(patients) == {"baseline", "P1-followup", "P2-followup"}
    assert patients["baseline"] == patients["P1-followup"] != patients["P2-followup"]
    assert PATIENT_ID not in patients["baseline"]


def test_series_with_their_own_study_identifiers_are_joined(tmp_path):
    for number, (modality, voxels) in enumerate(zip(MODALITIES, IMAGES)):
        write_series(tmp_path / modality, voxels, OBLIQUE_AFFINE, "", StudyInstanceUID=f"1.{number}")
    np.testing.assert_array_equal(load_scan(find_case(tmp_path), MODALITIES).image, IMAGES)


def test_missing_slice_is_refused(tmp_path):
    write_series(tmp_path, IMAGES[0], OBLIQUE_AFFINE, "T1")[5].unlink()
    with pytest.raises(BtsegError, match="unevenly spaced, 10 to 20 mm apart"):
        load_scan(find_case(tmp_path), ("t1",))


def test_repeated_positions_are_refused(tmp_path):
    for voxels in IMAGES[:2]:
        write_series(tmp_path, voxels, OBLIQUE_AFFINE, "T1", SeriesInstanceUID="1.5")
    with pytest.raises(BtsegError, match="30 frames at 15 positions"):
        load_scan(find_case(tmp_path), ("t1",))


@pytest.mark.parametrize("byte_count", [0, 140, 400, -100])
def test_truncated_dicom_file_is_named(tmp_path, byte_count):
    path = write_series(tmp_path, IMAGES[0], OBLIQUE_AFFINE, "T1")[0]
    path.write_bytes(path.read_bytes()[:byte_count])
    assert any(path.name in problem for problem in btseg.check(tmp_path).problems)


def test_dicom_slice_is_predicted_like_a_png(tmp_path):
    image = generate_phantom_slice(size=64)[0]
    pixels = np.round(255 * (image - image.min()) / np.ptp(image)).astype(np.uint8)
    Image.fromarray(pixels).save(tmp_path / "slice.png")
    (path,) = write_series(tmp_path / "dicom", pixels[None].astype(np.uint16) * 9, AXIAL_AFFINE, "T1", suffix="")
    case = find_case(path)
    assert (case.kind, case.name) == ("slice", "IM0000")
    np.testing.assert_allclose(load_scan(case).image, load_scan(find_case(tmp_path / "slice.png")).image, atol=1e-6)


def write_itk_case(directory, suffix):
    directory.mkdir()
    for modality, voxels in zip(("t1", "t1c", "t2", "fla"), IMAGES):
        nifti_path = directory.parent / "original.nii"
        nib.save(nib.Nifti1Image(voxels.T, OBLIQUE_AFFINE), nifti_path)
        sitk.WriteImage(sitk.ReadImage(nifti_path), directory / f"case_{modality}{suffix}", suffix == ".nrrd")
    return directory


@pytest.mark.parametrize("suffix", [".nrrd", ".nhdr", ".mha", ".mhd"])
def test_itk_formats_equal_nifti(tmp_path, suffix):
    case = find_case(write_itk_case(tmp_path / "case", suffix))
    for modality, voxels in zip(MODALITIES, IMAGES):
        assert_equals_nifti(case.images[modality], tmp_path, voxels)


@pytest.mark.parametrize("suffix", [".nrrd", ".mha"])
def test_truncated_itk_file_is_named(tmp_path, suffix):
    path = write_itk_case(tmp_path / "case", suffix) / f"case_t2{suffix}"
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(BtsegError, match=f"{path.name}: cannot be read"):
        load_scan(find_case(path.parent), MODALITIES)


def test_digest_covers_a_separate_data_file(tmp_path):
    directory = write_itk_case(tmp_path / "case", ".mhd")
    digest = find_case(directory).digest
    shutil.copyfile(directory / "case_t1.raw", directory / "case_t2.raw")
    assert find_case(directory).digest != digest


def test_data_file_in_another_directory_is_refused(tmp_path):
    directory = write_itk_case(tmp_path / "case", ".mhd")
    (directory / "case_t2.raw").rename(tmp_path / "case_t2.raw")
    header_path = directory / "case_t2.mhd"
    header_path.write_text(header_path.read_text().replace("case_t2.raw", "../case_t2.raw"))
    with pytest.raises(BtsegError, match="expected one file in the header's directory"):
        load_scan(find_case(directory), MODALITIES)


@pytest.mark.parametrize("prefixes", [[""], ["P01_", "P02_"]])
def test_converted_files_are_recognized_by_their_descriptions(tmp_path, prefixes):
    for prefix in prefixes:
        for number, (description, voxels) in enumerate(zip(DESCRIPTIONS.values(), IMAGES)):
            filename = f"{prefix}{description.replace(' ', '_')}_20240101_{number}.nii.gz"
            nib.save(nib.Nifti1Image(voxels.T, OBLIQUE_AFFINE), tmp_path / filename)
    cases, errors = discover_cases([tmp_path], read_metadata=False)
    assert errors == []
    assert [case.name for case in cases] == [prefix.rstrip("_") or tmp_path.name for prefix in prefixes]
    for case in cases:
        np.testing.assert_array_equal(load_scan(case, MODALITIES).image, IMAGES)


def test_missing_extra_is_named(tmp_path, monkeypatch):
    dicom_directory = write_study(tmp_path / "dicom")
    itk_directory = write_itk_case(tmp_path / "itk", ".mha")
    monkeypatch.setitem(sys.modules, "pydicom", None)
    monkeypatch.setitem(sys.modules, "SimpleITK", None)
    assert "'.[clinical]'" in find_error(dicom_directory)
    with pytest.raises(BtsegError, match=r"'\.\[clinical\]'"):
        load_scan(find_case(itk_directory), MODALITIES)


@pytest.mark.slow
def test_every_format_gives_one_mask_and_no_patient_tag_is_written(tmp_path):
    write_study(tmp_path / "in" / "visit")
    write_itk_case(tmp_path / "in" / "itk", ".nrrd")
    (tmp_path / "in" / "original.nii").unlink()
    for modality, voxels in zip(MODALITIES, IMAGES):
        nib.save(nib.Nifti1Image(voxels.T, OBLIQUE_AFFINE), tmp_path / "in" / f"nifti_{modality}.nii")
    btseg.predict(tmp_path / "in", tmp_path / "out")

    expected = nib.load(tmp_path / "out" / "nifti.nii.gz")
    assert expected.get_fdata().any()
    for name in ("visit", "case"):
        mask = nib.load(tmp_path / "out" / f"{name}.nii.gz")
        np.testing.assert_array_equal(mask.get_fdata(), expected.get_fdata())
        np.testing.assert_allclose(mask.affine, expected.affine, atol=1e-3)
    for path in (tmp_path / "out").iterdir():
        contents = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        assert not any(tag.encode() in contents for tag in ("Janet", PATIENT_ID, BIRTH_DATE))
