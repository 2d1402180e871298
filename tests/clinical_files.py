"""Writers of DICOM series, and phantom heads, for the tests of clinical input."""

import functools

import nibabel as nib
import numpy as np
import pydicom
from pydicom.uid import EnhancedMRImageStorage, MRImageStorage, generate_uid
from scipy import ndimage
from scipy.spatial.transform import Rotation

from btseg.core.case import MODALITIES
from btseg.data.phantoms import generate_phantom_volume, generate_smooth_field

PATIENT_NAME = "Roe^Janet"
PATIENT_ID = "MRN7731902"
BIRTH_DATE = "19610423"
DESCRIPTIONS = {"t1": "AX T1 PRE", "t1ce": "AX T1 POST", "t2": "AX T2 FSE", "flair": "AX T2 FLAIR"}
RAS_TO_LPS = np.diag([-1, -1, 1, 1])
HEAD_VOXEL_MM = 3


def build_movement(angles_degrees, shift_mm):
    return nib.affines.from_matvec(Rotation.from_euler("xyz", angles_degrees, degrees=True).as_matrix(), shift_mm)


def build_group(**sequences):
    """Return a functional group, given the tags of the single item of each of its sequences."""
    group = pydicom.Dataset()
    for keyword, tags in sequences.items():
        item = pydicom.Dataset()
        item.update(tags)
        setattr(group, keyword, [item])
    return group


def build_datasets(voxels, affine, description, is_enhanced=False, photometric="MONOCHROME2", **tags):
    """Return the DICOM data sets of `voxels`, of shape (slices, rows, columns), with a RAS `affine`."""
    lps_affine = RAS_TO_LPS @ affine
    voxel_sizes = nib.affines.voxel_sizes(lps_affine)
    orientation = (lps_affine[:3, :2] / voxel_sizes[:2]).T.ravel().round(7).tolist()
    pixel_spacing = voxel_sizes[[1, 0]].round(7).tolist()
    positions = [(lps_affine @ [0, 0, index, 1])[:3].round(5).tolist() for index in range(len(voxels))]
    common_tags = {
        "PatientName": PATIENT_NAME,
        "PatientID": PATIENT_ID,
        "PatientBirthDate": BIRTH_DATE,
        "StudyInstanceUID": "1.2.3",
        "SeriesInstanceUID": generate_uid(),
        "SeriesDescription": description,
        "Modality": "MR",
        "SOPClassUID": EnhancedMRImageStorage if is_enhanced else MRImageStorage,
    }
    datasets = []
    for index, pixels in enumerate([voxels] if is_enhanced else voxels):
        dataset = pydicom.Dataset()
        dataset.update(common_tags | tags)
        dataset.set_pixel_data(np.ascontiguousarray(pixels), photometric, 16)
        if is_enhanced:
            shared_group = build_group(
                PlaneOrientationSequence={"ImageOrientationPatient": orientation},
                PixelMeasuresSequence={"PixelSpacing": pixel_spacing},
            )
            dataset.SharedFunctionalGroupsSequence = [shared_group]
            dataset.PerFrameFunctionalGroupsSequence = [
                build_group(PlanePositionSequence={"ImagePositionPatient": position}) for position in positions
            ]
        else:
            dataset.ImagePositionPatient = positions[index]
            dataset.ImageOrientationPatient = orientation
            dataset.PixelSpacing = pixel_spacing
        datasets.append(dataset)
    return datasets


def save_datasets(datasets, directory, suffix=".dcm"):
    """Write `datasets` under names whose order is unrelated to the slices', and return the paths."""
    directory.mkdir(parents=True, exist_ok=True)
    first_number = len(list(directory.iterdir()))
    numbers = first_number + np.random.default_rng(0).permutation(len(datasets))
    paths = [directory / f"IM{number:04}{suffix}" for number in numbers]
    for dataset, path in zip(datasets, paths):
        dataset.save_as(path, enforce_file_format=True)
    return paths


def write_series(directory, voxels, affine, description, suffix=".dcm", **options):
    return save_datasets(build_datasets(voxels, affine, description, **options), directory, suffix)


@functools.cache
def generate_head(patient=0):
    """Return a phantom's four sequences as (brain, whole head), its labels, and its affine, centred on the origin."""
    images, labels = generate_phantom_volume(patient, size=240 // HEAD_VOXEL_MM)
    padding = ((6, 6), (0, 0), (0, 0))
    labels = np.pad(labels, padding)
    anatomy = generate_smooth_field(np.random.default_rng(patient), labels.shape, 24)
    contrasts = np.reshape([0.2, 0.15, -0.2, -0.1], (len(MODALITIES), 1, 1, 1))
    brains = np.pad(images, ((0, 0), *padding)) * np.exp(contrasts * anatomy / anatomy.std())
    distance_mm = ndimage.distance_transform_edt(brains[0] == 0) * HEAD_VOXEL_MM
    scalp = (distance_mm > 6) & (distance_mm < 14)
    heads = np.stack([brain + 1.5 * np.median(brain[brain > 0]) * scalp for brain in brains])
    affine = np.diag([-HEAD_VOXEL_MM, -HEAD_VOXEL_MM, HEAD_VOXEL_MM, 1.0])
    affine[:3, 3] = -affine[:3, :3] @ (np.array(labels.shape[::-1]) - 1) / 2
    return brains.astype(np.int16), heads.astype(np.int16), labels, affine
