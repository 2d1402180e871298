"""The app's requests, uploads and images, without a browser."""

import shutil
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp

import nibabel as nib
import numpy as np
import pytest
from clinical_files import DESCRIPTIONS, write_series
from PIL import Image
from stub_runs import make_band_network, make_stub_run

from btseg.core.schema import BRATS_SCHEMA, COLOR_CHANNELS, Label, build_schema
from btseg.data.phantoms import generate_phantom_volume, write_phantom_volumes
from btseg.inference.ensemble import open_ensemble
from btseg.webapp import request as request_module
from btseg.webapp.rendering import DISPLAY_SIZE, Frame, find_largest_tumor_slice, render_prediction
from btseg.webapp.request import PredictionRequest
from btseg.webapp.styles import LABEL_COLORS, render_legend
from btseg.webapp.uploads import store_upload
from btseg.webapp.viewer import describe_prediction, segment_upload

NETWORK = make_band_network((0.5, 2), (0.7, 2), (0.9, 2), channel_index=3)
VOLUME_MODEL = open_ensemble(make_stub_run(BRATS_SCHEMA, "volume", NETWORK))


@pytest.fixture(scope="module")
def volume_paths(tmp_path_factory):
    directory = write_phantom_volumes(tmp_path_factory.mktemp("volume"), patient_count=1)
    return {path.name.split("_")[-1].removesuffix(".nii.gz"): path for path in directory.rglob("*.nii.gz")}


@pytest.fixture(scope="module")
def image_paths(volume_paths):
    return [path for role, path in volume_paths.items() if role != "seg"]


def upload_files(temp_directory, paths_by_name):
    directory = Path(mkdtemp(dir=temp_directory))
    return store_upload([shutil.copy(path, directory / name) for name, path in paths_by_name.items()], temp_directory)


def drop_scan(request, temp_directory, paths, model=VOLUME_MODEL):
    return request.add_scan(upload_files(temp_directory, {path.name: path for path in paths}), temp_directory, model)


@pytest.mark.parametrize(
    ("old_names", "new_names", "is_same_scan"),
    [
        (["a_t1.nii.gz"], ["a_t2.nii.gz", "a_flair.nii.gz"], True),
        (["t1.nii.gz"], ["t2.nii.gz"], True),
        (["a.png"], ["a_mask.png"], True),
        (["a_t1.nii.gz"], ["b_t2.nii.gz"], False),
        (["t1.nii.gz", "t2.nii.gz"], ["t1.nii.gz", "flair.nii.gz"], False),
        (["a_t1.nii.gz", "a_t2.nii.gz"], ["unknown.nii.gz"], False),
        (["a.png"], ["b.png"], False),
        (["a.png"], ["a.png"], False),
        (["a.png"], ["a_t1.nii.gz"], False),
        (["notes.txt"], ["a.png"], False),
    ],
)
def test_drop_completes_the_scan_or_replaces_it(tmp_path, volume_paths, old_names, new_names, is_same_scan):
    request = PredictionRequest(ground_truth=upload_files(tmp_path, {"truth.nii.gz": volume_paths["seg"]}))
    for names in (old_names, new_names):
        request = request.add_scan(upload_files(tmp_path, dict.fromkeys(names, volume_paths["t1"])), tmp_path, None)
    expected_names = old_names + new_names if is_same_scan else new_names
    assert [path.name for path in request.scan.upload.paths] == expected_names
    assert (request.ground_truth is not None) == is_same_scan


def test_files_are_listed_by_sequence(tmp_path, volume_paths):
    request = drop_scan(PredictionRequest(), tmp_path, volume_paths.values())
    expected_lines = {f"{role}: {path.name}".replace("seg:", "ground truth:") for role, path in volume_paths.items()}
    assert set(request.scan.file_lines) == expected_lines


@pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "one series a drop"])
def test_dicom_study_is_listed_and_segmented(tmp_path, is_zip):
    images, _ = generate_phantom_volume(size=24)
    drops = [
        write_series(tmp_path / "study" / role, voxels, np.diag([-9, -9, 9, 1.0]), DESCRIPTIONS[role], suffix="")
        for role, voxels in zip(DESCRIPTIONS, images)
    ]
    if is_zip:
        drops = [[Path(shutil.make_archive(tmp_path / "patient", "zip", tmp_path / "study"))]]
    request = PredictionRequest()
    for paths in drops:
        request = drop_scan(request, tmp_path, paths)
    request.execute()
    assert request.message.startswith(f"Case: {'patient' if is_zip else 'upload'}\nWhole tumour")
    assert len(request.scan.file_lines) == 4
    assert f"t1ce: DICOM series AX T1 POST, {len(images[0])} images" in request.scan.file_lines


def test_ground_truth_does_not_run_the_model_again(tmp_path, volume_paths, image_paths, monkeypatch):
    request = drop_scan(PredictionRequest(), tmp_path, image_paths)
    request.execute()
    assert "Dice" not in request.message
    monkeypatch.delattr(request_module, "segment_upload")
    request = PredictionRequest(request.scan, upload_files(tmp_path, {"any name.nii.gz": volume_paths["seg"]}))
    request.execute()
    assert request.message.count("Dice") == 3


def test_ground_truth_on_another_grid_is_refused(tmp_path, volume_paths, image_paths):
    mask = nib.load(volume_paths["seg"])
    nib.save(nib.Nifti1Image(mask.dataobj, mask.affine * [2, 2, 2, 1]), tmp_path / "moved.nii.gz")
    request = PredictionRequest(ground_truth=upload_files(tmp_path, {"moved.nii.gz": tmp_path / "moved.nii.gz"}))
    request = drop_scan(request, tmp_path, image_paths)
    request.execute()
    assert request.view is None
    assert request.message.startswith("moved.nii.gz: is on another grid than the predicted mask (the affines differ)")


def test_files_of_a_replaced_request_are_deleted(tmp_path, volume_paths, image_paths):
    request = drop_scan(PredictionRequest(), tmp_path, image_paths)
    request.execute()
    assert request.view.mask_path.exists()
    request = drop_scan(request, tmp_path, [volume_paths["t1"]])
    request.execute()
    assert "has no t1ce or t2 or flair file" in request.message
    assert [path.name for path in tmp_path.rglob("*.nii.gz")] == [volume_paths["t1"].name]


def test_internal_error_is_named_and_logged(tmp_path, image_paths, monkeypatch):
    logged_messages = []
    monkeypatch.setattr(request_module, "segment_upload", lambda *_: 1 / 0)
    monkeypatch.setattr(request_module.logger, "exception", logged_messages.append)
    request = drop_scan(PredictionRequest(), tmp_path, image_paths)
    request.execute()
    assert request.view is None
    assert request.message.startswith("ZeroDivisionError: btseg failed with an internal error")
    assert len(logged_messages) == 1


def test_sequence_and_opacity_change_the_image(tmp_path, image_paths):
    view = segment_upload(image_paths, None, tmp_path, VOLUME_MODEL)
    frame = Frame(0, find_largest_tumor_slice(view, 0), opacity=0)
    image = render_prediction(view, frame)
    assert not np.ptp(image, axis=-1).any()
    assert np.array_equal(image, render_prediction(view, replace(frame, channel="flair")))
    assert not np.array_equal(image, render_prediction(view, replace(frame, channel="t1")))
    assert (render_prediction(view, replace(frame, opacity=1)) == LABEL_COLORS[0].rgb).all(axis=-1).any()


@pytest.mark.parametrize("x_direction", [-1, 1])
@pytest.mark.parametrize("plane_index", [0, 1])
def test_lesion_on_the_patients_right_is_drawn_at_the_left_edge(tmp_path, x_direction, plane_index):
    voxels = np.zeros((32, 32, 32), np.uint8)
    voxels[4:28, 4:28, 4:28] = 10
    voxels[22:28, 12:20, 12:20] = 100  # NIfTI's x increases towards the patient's right
    nib.save(nib.Nifti1Image(voxels[::x_direction], np.diag([x_direction, 1, 1, 1])), tmp_path / "scan.nii")
    schema = build_schema(["mri"], [Label("background", 0), Label("lesion", 1)])
    model = open_ensemble(make_stub_run(schema, "volume", make_band_network((0.5, 2))))
    view = segment_upload([tmp_path / "scan.nii"], None, tmp_path, model)
    image = render_prediction(view, Frame(plane_index, 16, opacity=1))
    _, columns = np.nonzero((image == LABEL_COLORS[0].rgb).all(axis=-1))
    assert columns.max() < DISPLAY_SIZE / 2


def test_text_legend_and_image_follow_the_schema(tmp_path):
    schema = build_schema(COLOR_CHANNELS, [Label("background", 0), Label("<b>polyp", 1), Label("tool", 2)])
    model = open_ensemble(make_stub_run(schema, "slice", make_band_network((0.3, 0.7), (0.7, 2))))
    indices = np.zeros((32, 32), np.uint8)
    indices[4:12, 4:12] = 1
    indices[20:24, 20:26] = 2
    Image.fromarray(np.dstack([indices * 100, 0 * indices, 0 * indices])).save(tmp_path / "scan.png")
    Image.fromarray(indices).save(tmp_path / "labels.png")
    view = segment_upload([tmp_path / "scan.png"], tmp_path / "labels.png", tmp_path, model)
    text = describe_prediction(view)
    assert "<b>polyp (green): 64 pixels" in text
    assert "tool (red): 24 pixels" in text
    assert text.count("Dice 1.000") == 2
    assert "&lt;b&gt;polyp" in render_legend(view.schema, has_ground_truth=True)
    assert render_prediction(view, Frame(opacity=0)).max(axis=(0, 1)).tolist() == [255, 0, 0]
