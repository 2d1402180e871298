"""Reading slices, masks, directory layouts and metadata tables in the forms that users save them."""

import shutil
import struct
import unicodedata
import zipfile
import zlib

import cv2
import h5py
import numpy as np
import pytest
from helpers import compute_dice, write_mat
from PIL import Image

import btseg
from btseg import BtsegError
from btseg.core.case import Case, Source
from btseg.data.dataset import find_cases, load_prediction, load_scan
from btseg.data.phantoms import generate_phantom_slice, write_phantom_slices
from btseg.io import raster
from btseg.io.raster import read_image, read_soft_mask

PIXELS, MASK = (array[:, 10:110] for array in generate_phantom_slice(1))
NORMALIZED_PIXELS = (PIXELS - PIXELS.min()) / np.ptp(PIXELS)
WHITE_MASK = MASK * np.uint8(255)
RED_MASK = MASK[..., None] * np.array([255, 0, 0], np.uint8)
EXIF_ORIENTATION_TAG = 0x0112
EXIF_ROTATE_CLOCKWISE = 6


def make_writer(pixels, **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    return lambda path: image.save(path, **options)


def make_rotated_writer(pixels):
    exif = Image.Exif()
    exif[EXIF_ORIENTATION_TAG] = EXIF_ROTATE_CLOCKWISE
    return make_writer(np.rot90(pixels), exif=exif, quality=98)


def make_palette_writer(*colors, indices=MASK):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette([value for color in colors for value in color])
    return make_writer(image)


def write_16_bit_color(path):
    cv2.imwrite(str(path), np.dstack([PIXELS.astype(np.uint16) * 3] * 3))


def write_files(root, pixels_by_name):
    for name, pixels in pixels_by_name.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / name)
    return root


IMAGE_WRITERS = {
    "plain.bmp": make_writer(PIXELS),
    "plain.TIFF": make_writer(PIXELS),
    "full-16.png": make_writer(PIXELS.astype(np.uint16) * 257),
    "12-in-16.tif": make_writer(PIXELS.astype(np.uint16) * 16),
    "big-endian.tif": make_writer(PIXELS.astype(">u2") * np.array(16, ">u2")),
    "float.tif": make_writer(PIXELS.astype(np.float32) - 100),
    "rgb.png": make_writer(np.dstack([PIXELS] * 3)),
    "rgb-16.png": write_16_bit_color,
    "rgb-16.tif": write_16_bit_color,
    "rgba.png": make_writer(Image.fromarray(PIXELS).convert("RGBA")),
    "gray-alpha.png": make_writer(Image.fromarray(PIXELS).convert("LA")),
    "palette.png": make_palette_writer(*[(value,) * 3 for value in range(255, -1, -1)], indices=255 - PIXELS),
    "rotated.png": make_rotated_writer(PIXELS),
    "rotated.tif": make_rotated_writer(PIXELS),
    "rotated.jpg": make_rotated_writer(PIXELS),
    "cmyk.jpeg": make_writer(Image.fromarray(PIXELS).convert("CMYK"), quality=98),
}
MASK_WRITERS = {
    "ones.png": make_writer(MASK.astype(np.uint8)),
    "white.bmp": make_writer(WHITE_MASK),
    "one-bit.png": make_writer(MASK),
    "one-bit.tif": make_writer(MASK),
    "16-bit.png": make_writer(MASK * np.uint16(65535)),
    "16-bit-ones.png": make_writer(MASK.astype(np.uint16)),
    "float.tif": make_writer(MASK.astype(np.float32)),
    "palette.png": make_palette_writer((0, 0, 0), (128, 0, 0)),
    "palette-on-purple.png": make_palette_writer((68, 1, 84), (253, 231, 37)),
    "palette-black-background-second.png": make_palette_writer((255, 255, 255), (0, 0, 0), indices=~MASK),
    "palette-black-tumor.png": make_palette_writer((255, 255, 255), (0, 0, 0)),
    "palette-black-on-blue.png": make_palette_writer((0, 0, 200), (0, 0, 0)),
    "red.png": make_writer(RED_MASK),
    "dark-blue.png": make_writer(RED_MASK[..., ::-1] // 2),
    "red-opaque.png": make_writer(Image.fromarray(RED_MASK).convert("RGBA")),
    "only-alpha.png": make_writer(np.dstack([np.zeros_like(RED_MASK), WHITE_MASK])),
    "soft.png": make_writer(cv2.GaussianBlur(WHITE_MASK, (0, 0), 0.6)),
    "white.jpg": make_writer(WHITE_MASK, quality=75),
    "red.jpg": make_writer(RED_MASK, quality=90),
    "rotated.jpg": make_rotated_writer(WHITE_MASK),
}


@pytest.mark.parametrize("name", IMAGE_WRITERS)
def test_image_formats_give_equal_arrays(tmp_path, name):
    IMAGE_WRITERS[name](tmp_path / name)
    tolerance = 0.03 if ".jp" in name else 1e-6
    assert np.abs(read_image(tmp_path / name) - NORMALIZED_PIXELS).max() < tolerance


@pytest.mark.parametrize("name", MASK_WRITERS)
def test_mask_formats_give_equal_arrays(tmp_path, name):
    MASK_WRITERS[name](tmp_path / name)
    assert np.array_equal(read_soft_mask(tmp_path / name) >= 0.5, MASK)


def test_mask_threshold_is_128(tmp_path):
    pixels = WHITE_MASK.copy()
    pixels[5, 5:7] = [127, 128]
    make_writer(pixels)(tmp_path / "soft.png")
    assert (read_soft_mask(tmp_path / "soft.png")[5, 5:7] >= 0.5).tolist() == [False, True]


RECTANGLE_MASK = np.pad(np.full((30, 30), 255, np.uint8), [(21, 49), (20, 50)])
SOFT_MASKS = {
    "halved": cv2.resize(WHITE_MASK, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA),
    "halved-rectangle": cv2.resize(RECTANGLE_MASK, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA),
    "bilinear": cv2.resize(WHITE_MASK, None, fx=4, fy=4, interpolation=cv2.INTER_LINEAR),
    "lanczos": cv2.resize(WHITE_MASK, None, fx=4, fy=4, interpolation=cv2.INTER_LANCZOS4),
    "blurred": cv2.GaussianBlur(WHITE_MASK, (0, 0), 3),
}


@pytest.mark.parametrize("name", SOFT_MASKS)
def test_soft_edge_is_not_a_second_class(tmp_path, name):
    make_writer(SOFT_MASKS[name])(tmp_path / "mask.png")
    assert np.allclose(read_soft_mask(tmp_path / "mask.png"), SOFT_MASKS[name] / SOFT_MASKS[name].max())


def write_oversized_header(path):
    """Write a PNG whose header declares 20,000 × 20,000 pixels."""
    make_writer(PIXELS)(path)
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", 20_000, 20_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)


def write_truncated_image(path):
    make_writer(PIXELS)(path)
    path.write_bytes(path.read_bytes()[:1200])


def build_two_class_mask(gray_value, width):
    """Return the white mask inside a grey rim of `width` pixels."""
    is_tumor = cv2.dilate(WHITE_MASK, np.ones((3, 3), np.uint8), iterations=width) > 0
    return np.select([MASK, is_tumor], [255, gray_value]).astype(np.uint8)


def build_inverted_mask_with_black_corner():
    pixels = 255 - WHITE_MASK
    pixels[0, 0] = 0
    return pixels


MULTI_PAGE_WRITER = make_writer(PIXELS, save_all=True, append_images=[Image.fromarray(WHITE_MASK)])
RESIZED_TWO_CLASS_MASK = cv2.resize(build_two_class_mask(85, 6), None, fx=1.5, fy=1.5)
INVALID_FILES = {
    "oversized.png": (write_oversized_header, read_image, "8192"),
    "truncated.png": (write_truncated_image, read_image, "truncated"),
    "truncated.jpg": (write_truncated_image, read_image, "truncated"),
    "empty.png": (lambda path: path.touch(), read_image, "cannot be read"),
    "nan.tif": (make_writer(np.where(MASK, np.nan, 1).astype(np.float32)), read_image, "NaN"),
    "pages.tif": (MULTI_PAGE_WRITER, read_image, "several"),
    "labels.png": (make_writer(MASK + np.roll(MASK, 3, 0).astype(np.uint8)), read_soft_mask, "second class"),
    "scan.png": (make_writer(PIXELS), read_soft_mask, "not look like a mask"),
    "inverted.png": (make_writer(255 - WHITE_MASK), read_soft_mask, "black background"),
    "inverted-corner.png": (make_writer(build_inverted_mask_with_black_corner()), read_soft_mask, "invert it"),
    "inverted-corner.jpg": (make_writer(build_inverted_mask_with_black_corner()), read_soft_mask, "invert it"),
    "inverted-framed.png": (make_writer(np.pad(255 - WHITE_MASK, 1)), read_soft_mask, "invert it"),
    "inverted-empty.png": (make_writer(np.full_like(WHITE_MASK, 255)), read_soft_mask, "invert it"),
    "class-85.png": (make_writer(build_two_class_mask(85, 6)), read_soft_mask, "second class"),
    "class-128.png": (make_writer(build_two_class_mask(128, 6)), read_soft_mask, "second class"),
    "class-1.png": (make_writer(build_two_class_mask(1, 6)), read_soft_mask, "second class"),
    "class-thin.png": (make_writer(build_two_class_mask(85, 1)), read_soft_mask, "second class"),
    "class-resized.png": (make_writer(RESIZED_TWO_CLASS_MASK), read_soft_mask, "second class"),
    "class-85.jpg": (make_writer(build_two_class_mask(85, 6)), read_soft_mask, "second class"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_invalid_file_error_names_path_and_cause(tmp_path, name):
    write_file, read_file, cause = INVALID_FILES[name]
    write_file(tmp_path / name)
    with pytest.raises(BtsegError, match=f"{name}: .*{cause}"):
        read_file(tmp_path / name)


def test_prediction_may_mark_most_of_the_image(tmp_path):
    make_writer(build_inverted_mask_with_black_corner())(tmp_path / "1.png")
    assert load_prediction(Case("1", "slice", mask=Source(tmp_path / "1.png"))).mask.mean() > 0.9


def test_internal_error_is_not_reported_as_unreadable_file(tmp_path, monkeypatch):
    make_writer(WHITE_MASK)(tmp_path / "mask.png")
    monkeypatch.setattr(raster, "summarize_mask", None)
    with pytest.raises(TypeError):
        read_soft_mask(tmp_path / "mask.png")


def test_files_are_paired_by_normalized_name(tmp_path):
    other_pixels, other_mask = generate_phantom_slice(2)
    pixels_by_name = {
        "Images/tête 1.PNG": PIXELS,
        unicodedata.normalize("NFD", "MASKS/Tête 1.bmp"): WHITE_MASK,
        "a.b.tif": other_pixels,
        "a.b_mask.png": other_mask,
        "Images/._tête 1.png": other_pixels,
        "Images/.ipynb_checkpoints/1-checkpoint.png": other_pixels,
        "__MACOSX/Images/2.png": other_pixels,
    }
    first, second = find_cases(write_files(tmp_path / "mes données" / "masks", pixels_by_name))
    assert (first.name, second.name) == ("a.b", "tête 1")
    assert np.array_equal(load_scan(first).mask[0], other_mask)
    assert np.array_equal(load_scan(second).mask[0], MASK)


def test_250_character_filename_is_read_and_written(tmp_path):
    name = "n" * 250
    data_directory = write_files(tmp_path / "data", {f"images/{name}.png": PIXELS, f"masks/{name}.png": WHITE_MASK})
    (case,) = find_cases(data_directory)
    raster.write_slice_mask(tmp_path / f"{name}.png", load_scan(case).mask)
    assert np.array_equal(read_soft_mask(tmp_path / f"{name}.png"), MASK)


def test_check_reports_all_problems(tmp_path):
    pixels_by_name = {f"images/{name}": PIXELS for name in ("1.png", "1.jpg", "2.png", "4.png", "5.png")}
    pixels_by_name |= {f"masks/{name}.png": WHITE_MASK for name in (1, 3, 5)}
    pixels_by_name["masks/4.png"] = WHITE_MASK.T
    problems = "\n".join(btseg.check(write_files(tmp_path, pixels_by_name)).problems)
    for expected in ("1.png: two files for the image", "2.png: has no mask", "3.png: has no image", "4.png: the mask"):
        assert expected in problems
    assert "5.png" not in problems


def test_symbolic_links_are_followed_without_cycles(tmp_path, slice_directory):
    for name in ("images", "masks"):
        (tmp_path / name).symlink_to(slice_directory / name)
    (tmp_path / "cycle").symlink_to(tmp_path)
    assert len(find_cases(tmp_path)) == 120


@pytest.mark.parametrize("form", ["unpacked", "zipped", "both"])
def test_figshare_matlab_files_are_read(tmp_path, form):
    write_mat(tmp_path / "1.mat", PIXELS, MASK, "MR040240B", 3)
    write_mat(tmp_path / "2.mat", PIXELS, MASK, "100360", 2)
    with h5py.File(tmp_path / "cvind.mat", "w", userblock_size=512) as file:
        file["cvind"] = [[5.0], [2.0]]
    if form != "unpacked":
        with zipfile.ZipFile(tmp_path / "part.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for name in ("1.mat", "2.mat"):
                archive.write(tmp_path / name, name)
                archive.writestr(f"__MACOSX/._{name}", "resource fork")
                if form == "zipped":
                    (tmp_path / name).unlink()
    cases = find_cases(tmp_path)
    metadata = [(case.name, case.patient, case.tumor_type, case.fold) for case in cases]
    assert metadata == [("1", "MR040240B", "pituitary", 5), ("2", "100360", "glioma", 2)]
    assert np.array_equal(load_scan(cases[0]).mask[0], MASK)
    assert np.allclose(load_scan(cases[0]).image[0, 0], NORMALIZED_PIXELS)


def test_folds_are_read_from_real_matlab_file(tmp_path, real_data_directory):
    write_mat(tmp_path / "3064.mat", PIXELS, MASK)
    shutil.copy(real_data_directory / "cvind5fold.mat", tmp_path / "cvind.mat")
    (case,) = find_cases(tmp_path)
    assert case.fold in range(1, 6)


def test_real_masks_agree_at_both_resolutions(real_data_directory):
    reduced_cases = {case.name: case for case in find_cases(real_data_directory / "figshare")}
    for case in find_cases(real_data_directory / "figshare-512"):
        assert compute_dice(load_scan(case).mask[0, ::2, ::2], load_scan(reduced_cases[case.name]).mask[0]) > 0.9


@pytest.mark.slow
def test_all_real_soft_masks_are_read(real_data_directory):
    paths = list((real_data_directory / "figshare/masks").iterdir())
    assert sum(read_soft_mask(path).any() for path in paths) == 3064


def write_table(directory, content):
    """Write three phantom slices, named 1 to 3, with `content` as their slices.csv."""
    write_phantom_slices(directory, patient_count=2, size=32)
    (directory / "slices.csv").write_bytes(content)
    return directory


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffIMAGE;Patient;Tumor_Type;Fold\r\n\r\n1;é 1;Glioma;1\r\n;;;\r\n2;007;;2\r\n3;007;;2\r\n",
        "sep=;\nMy scans;;\nfold; Patient ID ;image;tumour type\n"
        "1.0;é 1 ;images\\1.png;glioma\n2;007;2.PNG;#N/A\n2;007;3.0\n",
        'image\tpatient\ttumor_type\tfold\n"3"\t"007"\t\t2\n2\t007\t\t2\n1\té 1\tglioma\t1\n99\tabsent\t\t\n',
    ],
)
def test_spreadsheet_exports_are_read(tmp_path, text):
    cases = find_cases(write_table(tmp_path, text.encode()))
    metadata = [(case.patient, case.tumor_type, case.fold) for case in cases]
    assert metadata == [("é 1", "glioma", 1), ("007", None, 2), ("007", None, 2)]


@pytest.mark.parametrize(
    "content, cause",
    [
        (b"image,patient\n1,a\n2,b\n", "no row for 3"),
        (b"image,patient\n1,a\n2,b\n3,c\n1,d\n", "line 2 and 5: the rows for 1 disagree"),
        (b"image,patient,fold\n1,a,x\n2,b,1\n3,c,1\n", "line 2: the fold 'x'"),
        (b"1,a\n2,b\n3,c\n", "header"),
        ("image,patient\n1,é\n".encode("cp1252"), "UTF-8"),
    ],
)
def test_invalid_table_is_refused(tmp_path, content, cause):
    with pytest.raises(BtsegError, match=f"slices.csv.*{cause}"):
        find_cases(write_table(tmp_path, content))


@pytest.mark.parametrize("variant", ["MÉNINGIOME BÉNIN", "me\u0301ningiome be\u0301nin", "méningiome\u00a0 bénin."])
def test_tumor_type_variants_are_one_type(tmp_path, variant):
    text = f"image,patient,tumor_type\n1,a,méningiome bénin\n2,b,{variant}\n3,b,{variant}\n"
    assert {case.tumor_type for case in find_cases(write_table(tmp_path, text.encode()))} == {"méningiome bénin"}


@pytest.mark.parametrize("name", ["tumor-free", "Tumour_Free", "no_tumor", "notumor", "healthy", "scans/No Tumour"])
def test_tumor_free_directory_gives_empty_masks(tmp_path, name):
    write_files(tmp_path / name, {"images/1.png": PIXELS})
    for data_directory in (tmp_path / name, tmp_path):
        (case,) = find_cases(data_directory)
        assert np.array_equal(load_scan(case).mask[0], np.zeros(PIXELS.shape))
    assert "1 cases have no mask file and are declared tumour-free" in btseg.check(tmp_path).notes[0]


def test_tumor_free_directory_may_be_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path / "healthy", {"1.png": PIXELS}))
    assert len(find_cases(".")) == 1


@pytest.mark.parametrize("name", ["scans", "unhealthy", "not-healthy", "healthy_and_tumor", "healthy/scans"])
def test_undeclared_missing_masks_are_refused(tmp_path, name):
    with pytest.raises(BtsegError, match="has no masks.*tumor-free.*tumor_type to none"):
        find_cases(write_files(tmp_path / name, {"1.png": PIXELS}))


def test_tumor_free_name_is_ignored_if_directory_has_masks(tmp_path):
    pixels_by_name = {"images/1.png": PIXELS, "images/2.png": PIXELS, "masks/1.png": WHITE_MASK}
    with pytest.raises(BtsegError, match="2.png: has no mask"):
        find_cases(write_files(tmp_path / "healthy", pixels_by_name))


def test_tumor_type_overrides_tumor_free_directory_name(tmp_path):
    data_directory = write_files(tmp_path / "healthy", {"1.png": PIXELS, "2.png": PIXELS})
    (data_directory / "slices.csv").write_text("image,patient,tumor_type\n1,a,\n2,b,glioma\n")
    (problem,) = btseg.check(data_directory).problems
    assert "2.png: has no mask" in problem


def test_tumor_type_none_gives_empty_mask_and_no_type(tmp_path):
    write_table(tmp_path, b"image,patient,tumor_type\n1,a,glioma\n2,b,None\n3,b,none.\n")
    (tmp_path / "masks/2.png").unlink()
    write_files(tmp_path, {"masks/3.png": np.zeros((32, 32), np.uint8)})
    cases = find_cases(tmp_path)
    assert [case.tumor_type for case in cases] == ["glioma", None, None]
    assert [load_scan(case).mask.any() for case in cases] == [True, False, False]
