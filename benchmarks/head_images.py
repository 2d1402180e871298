"""The images on which train_head_detector.py trains and evaluates: heads, other images, and layouts around a slice.

Images are uint8 arrays of shape (rows, columns) unless a docstring says otherwise.
"""

import string
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import cv2
import nibabel as nib
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from numpy.random import Generator
from PIL import Image

from btseg.data.phantoms import generate_phantom_slice
from btseg.data.splits import normalize_patient_id
from btseg.inference.head_layout import Box
from btseg.io.raster import min_max_normalize
from btseg.utils.files import read_csv

ImageSets = dict[tuple[str, str], list[np.ndarray]]  # by split and source

SPLIT_BY_HASH = ("train",) * 8 + ("validation", "test")
MAX_SOURCE_SIDE = 320
# The sample files of pydicom that show other parts of the body.
DICOM_SPLITS = {
    "train": ("MR-SIEMENS-DICOM-WithOverlays", "RG1_UNCR", "US1_UNCR", "CT_small", "OBXXXX1A", "mlut_18", "liver"),
    "test": ("explicit_VR-UN", "MR2_UNCR", "RG3_UNCR", "gdcm-US-ALOKA-16", "JPEG2000_UNC", "MR_small", "color-px"),
}


def to_uint8(values: np.ndarray) -> np.ndarray:
    return np.round(255 * min_max_normalize(values)).astype(np.uint8)


def assign_split(group: str) -> str:
    return SPLIT_BY_HASH[zlib.crc32(group.encode()) % len(SPLIT_BY_HASH)]


def resize(image: np.ndarray, height: float, width: float) -> np.ndarray:
    interpolation = cv2.INTER_AREA if height < len(image) else cv2.INTER_LINEAR
    return cv2.resize(image, (max(round(width), 2), max(round(height), 2)), interpolation=interpolation)


def read_gray(path: Path) -> np.ndarray:
    """Read an image file at no more than `MAX_SOURCE_SIDE` pixels, with transparent pixels black."""
    with Image.open(path) as image:
        image.thumbnail((MAX_SOURCE_SIDE, MAX_SOURCE_SIDE))
        gray, alpha = np.moveaxis(np.asarray(image.convert("RGBA").convert("LA"), np.float32), -1, 0)
    return (gray * alpha / 255).astype(np.uint8)


def has_visible_head(image: np.ndarray) -> bool:
    """Return whether a slice has a dark background and 5% or more foreground, which most noise-only slices lack."""
    smooth = cv2.blur(image.astype(np.float32), (7, 7))
    peak = np.percentile(smooth, 99.5)
    return bool(np.percentile(smooth, 20) < 0.15 * peak and np.mean(smooth > 0.25 * peak) > 0.05)


def sample_volume_slices(path: Path, count: int, rng: Generator) -> list[np.ndarray]:
    """Return `count` slices of a NIfTI volume, from all three planes, with square pixels."""
    file = nib.as_closest_canonical(nib.load(path))
    voxels = np.asarray(file.dataobj)
    slices = []
    for axis in rng.integers(3, size=count):
        areas = np.sum(np.moveaxis(voxels, axis, 0)[:, ::4, ::4] > 0.1 * voxels[::4, ::4, ::4].max(), axis=(1, 2))
        plane = np.rot90(voxels.take(rng.choice(np.flatnonzero(areas >= 0.1 * areas.max())), axis))
        column_spacing, row_spacing = np.delete(file.header.get_zooms()[:3], axis)
        slices.append(resize(to_uint8(plane), len(plane) * row_spacing / column_spacing, plane.shape[1]))
    return slices


def list_figshare_files(data_directory: Path) -> dict[str, list[Path]]:
    """Return the Figshare images by split: fold 1 tests, fold 2 validates, and no patient is in two splits."""
    rows = read_csv(data_directory / "figshare/slices.csv")
    patient_splits: dict[str, str] = {}
    paths = defaultdict(list)
    for row in sorted(rows, key=lambda row: int(row["fold"])):
        split = {1: "test", 2: "validation"}.get(int(row["fold"]), "train")
        if patient_splits.setdefault(normalize_patient_id(row["patient"]), split) == split:
            paths[split].append(data_directory / f"figshare/images/{row['image']}.png")
    return paths


def load_heads(data_directory: Path, brats_directory: Path, sources_directory: Path) -> ImageSets:
    """Load head slices, split by patient. LGG is never trained on: one hospital validates, the other tests."""
    rng = np.random.default_rng(0)
    heads: ImageSets = defaultdict(list)
    for split, paths in list_figshare_files(data_directory).items():
        heads[split, "figshare"] = [read_gray(path) for path in paths]
    for row in read_csv(data_directory / "tumor-free/slices.csv"):
        if row["source"] == "ixi-1mm":
            image = read_gray(data_directory / f"tumor-free/images/{row['image']}.png")
            heads[assign_split(row["patient"]), "ixi"].append(image)
    for path in sorted(sources_directory.glob("ixi/*.nii.gz")):
        heads[assign_split(path.name.split("-")[0]), "ixi"] += sample_volume_slices(path, 12, rng)
    for path in sorted(brats_directory.glob("*/*/*.nii.gz")):
        if not path.name.endswith("_seg.nii.gz"):
            heads[assign_split(path.parent.name), "brats"] += sample_volume_slices(path, 8, rng)
    for path in sorted(sources_directory.glob("lgg/*/*[0-9].tif")):
        with Image.open(path) as file:
            image = np.asarray(file)[..., rng.integers(3)].copy()  # pre-contrast, FLAIR or post-contrast
        split = "validation" if path.name.startswith("TCGA_HT") else "test"
        if read_gray(path.with_stem(f"{path.stem}_mask")).any():
            heads[split, "lgg with tumor"].append(image)
        elif has_visible_head(image):
            heads[split, "lgg without tumor"].append(image)
    for patient_index in range(100_000, 100_800):
        size = int(rng.choice([32, 48, 48, 64, 96, 128, 192, 256]))
        image, _ = generate_phantom_slice(patient_index, size=size, has_tumor=bool(rng.random() < 0.7))
        heads[assign_split(str(patient_index)), "phantoms"].append(image)
    return heads


def find_images(directory: Path, patterns: Iterable[str] = ("*.png", "*.jpg")) -> list[Path]:
    return sorted(path for pattern in patterns for path in directory.rglob(pattern) if path.is_file())


def load_other_images(data_directory: Path, sources_directory: Path) -> ImageSets:
    """Load images that are no head scan. scikit-image's samples and half of pydicom's are never trained on."""
    import pydicom
    import skimage

    rng = np.random.default_rng(0)
    resource_directory = sources_directory / "debian/usr/share"
    sources = {
        "objects": find_images(resource_directory / "tuxpaint/stamps"),
        "photographs": [
            *find_images(resource_directory / "backgrounds", ["*.jpg"]),
            *find_images(resource_directory / "doc/opencv-doc/examples"),
            *find_images(resource_directory / "doc/opencv-doc/opencv4", ["*.jpg"]),
        ],
        "endoscopy": find_images(sources_directory / "kvasir/images")[::2],
    }
    images: ImageSets = defaultdict(list)
    for source, paths in sources.items():
        for path in paths:
            if min((image := read_gray(path)).shape) >= 32:
                images[assign_split(path.stem[:6]), source].append(image)  # similar files share a prefix
    for path in sorted(data_directory.glob("hippocampus/imagesTr/[!.]*.nii.gz")):
        images[assign_split(path.name), "hippocampus"] += sample_volume_slices(path, 2, rng)
    for path in find_images(Path(skimage.__file__).with_name("data")):
        if path.name != "phantom.png":  # the Shepp-Logan phantom is a drawing of a head
            images["test", "scikit-image"].append(read_gray(path))
    for split, names in DICOM_SPLITS.items():
        for name in names:
            pixels = pydicom.dcmread(next(sources_directory.glob(f"pydicom/**/{name}.dcm"))).pixel_array
            image = to_uint8(np.atleast_3d(pixels).mean(axis=-1))
            scale = MAX_SOURCE_SIDE / max(image.shape)
            images[split, "radiology"].append(resize(image, scale * image.shape[0], scale * image.shape[1]))
    return images


def choose(items: list[np.ndarray], rng: Generator) -> np.ndarray:
    return items[rng.integers(len(items))]


def generate_smooth_field(shape: tuple[int, ...], cell_count: int, rng: Generator) -> np.ndarray:
    cells = rng.standard_normal((cell_count, cell_count), np.float32)
    return cv2.resize(cells, shape[::-1], interpolation=cv2.INTER_CUBIC)


def compress_as_jpeg(image: np.ndarray, quality: int) -> np.ndarray:
    return cv2.imdecode(cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1], cv2.IMREAD_UNCHANGED)


def draw_text(image: np.ndarray, left: float, baseline: float, color: object, scale: float, rng: Generator) -> None:
    """Draw a line of random characters on `image`, in place."""
    text = "".join(rng.choice(list(string.ascii_letters + string.digits + "  :."), rng.integers(4, 14)))
    cv2.putText(image, text, (int(left), int(baseline)), cv2.FONT_HERSHEY_SIMPLEX, scale, color, 1, cv2.LINE_AA)


def crop_to_foreground(image: np.ndarray) -> np.ndarray:
    left, top, width, height = cv2.boundingRect((cv2.blur(image, (5, 5)) > 0.15 * image.max()).view(np.uint8))
    return image[top : top + height, left : left + width] if min(width, height) >= 16 else image


def crop_randomly(image: np.ndarray, max_fraction: float, rng: Generator) -> np.ndarray:
    """Remove up to `max_fraction` of the image from each side."""
    top, bottom, left, right = (rng.uniform(0, max_fraction, 4) * np.repeat(image.shape, 2)).astype(int)
    return image[top : image.shape[0] - bottom, left : image.shape[1] - right]


def warp(image: np.ndarray, strength: float, rng: Generator) -> np.ndarray:
    """Displace pixels smoothly by about `strength` times the image's height."""
    rows, columns = np.indices(image.shape, np.float32)
    rows += strength * len(image) * generate_smooth_field(image.shape, 4, rng)
    columns += strength * len(image) * generate_smooth_field(image.shape, 4, rng)
    return cv2.remap(image, columns, rows, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)


def remap_contrast(image: np.ndarray, rng: Generator) -> np.ndarray:
    """Reorder the brightness of tissues, as another MRI sequence does. The background stays dark."""
    intensities = np.array([0, 0.1, 0.25, 0.45, 0.7, 1]) * np.percentile(image[::2, ::2], 99.5)
    table = np.interp(np.arange(256), intensities, [0, 0.08, *rng.uniform(0.2, 1, 4)])
    return cv2.LUT(image, (255 * table).astype(np.uint8))


def add_scalp(brain: np.ndarray, rng: Generator) -> np.ndarray:
    """Draw fluid, skull and scalp around a skull-stripped slice. No other training source has T2 or FLAIR heads."""
    brain = np.pad(crop_to_foreground(brain), 24)
    outline = cv2.morphologyEx((brain > 0).view(np.uint8), cv2.MORPH_CLOSE, np.ones((15, 15), np.uint8))
    distance = cv2.distanceTransform(1 - outline, cv2.DIST_L2, 3) + generate_smooth_field(brain.shape, 8, rng)
    intensities = [rng.uniform(0, 200), 10, rng.uniform(10, 120), 15, rng.uniform(80, 255), rng.uniform(40, 200), 0]
    layers = np.interp(distance, np.cumsum(rng.uniform(1, 3, len(intensities))), intensities)
    return np.where(outline, brain, layers * np.exp(0.2 * generate_smooth_field(brain.shape, 20, rng)).clip(0, 1))


def augment(image: np.ndarray, rng: Generator) -> np.ndarray:
    """Vary orientation, framing, contrast, noise, resolution and compression. Both classes get the same changes."""
    image = to_uint8(image)
    if rng.random() < 0.3:
        image = np.rot90(image, rng.integers(4))
    image = np.ascontiguousarray(image[:, :: rng.choice([-1, 1])])
    if rng.random() < 0.3:
        center = (image.shape[1] / 2, image.shape[0] / 2)
        image = cv2.warpAffine(image, cv2.getRotationMatrix2D(center, rng.uniform(-25, 25), 1), image.shape[::-1])
    if rng.random() < 0.4:
        image = crop_randomly(crop_to_foreground(image), float(rng.choice([0, 0.05, 0.15])), rng)
    if rng.random() < 0.05:  # resampling to another scan's grid leaves an empty wedge
        rows, columns = np.indices(image.shape)
        image = image * (rows < rng.uniform(0.55, 0.9) * len(image) + rng.uniform(-0.3, 1) * columns)
    scale = rng.uniform(90, 260) / max(image.shape)
    image = resize(image, scale * image.shape[0] * rng.uniform(0.8, 1.25), scale * image.shape[1])
    if rng.random() < 0.15:
        image = remap_contrast(image, rng)
    values = image.astype(np.float32) / 255
    if rng.random() < 0.3:
        values *= np.exp(0.25 * generate_smooth_field(image.shape, 3, rng))
    if rng.random() < 0.6:
        values = np.minimum(values * rng.uniform(1, 1.8), 1) ** rng.uniform(0.55, 1.5)
    if rng.random() < 0.2:
        values = values + rng.uniform(0, 1.5) * (values - cv2.GaussianBlur(values, (0, 0), 1.5))
    if rng.random() < 0.3:
        noise = rng.uniform(0, 0.07) * rng.standard_normal((2, *image.shape), np.float32)
        values = np.hypot(values + noise[0], noise[1])  # Rician, as in MRI
    image = to_uint8(values.clip(0, 1))
    if rng.random() < 0.2:
        for _ in range(rng.integers(1, 7)):
            left = rng.choice([0, 0.75]) * image.shape[1]
            draw_text(image, left, rng.uniform(0, 1) * len(image), 255, rng.uniform(0.2, 0.4), rng)
    return compress_as_jpeg(image, int(rng.integers(30, 95))) if rng.random() < 0.4 else image


def generate_noise(rng: Generator) -> np.ndarray:
    shape = (int(rng.integers(64, 256)),) * 2
    cell_counts = np.exp(rng.uniform(np.log(2), np.log(300), rng.integers(1, 4))).astype(int)
    field = np.sum([rng.random() * generate_smooth_field(shape, count, rng) for count in cell_counts], axis=0)
    return to_uint8(choose([field, np.abs(field), field.clip(0), field > 0, rng.random(shape)], rng))


def generate_drawing(rng: Generator) -> np.ndarray:
    """Return random ellipses, rectangles, lines and text on a plain background."""
    size = 192
    image = np.full((size, size), rng.choice([0, 0, 255, rng.integers(256)]), np.uint8)
    kinds = rng.choice(["ellipse", "rectangle", "line", "text"], 2)
    for kind in rng.choice(kinds, rng.choice([1, 2, 4, 10, 40])):
        start, stop = rng.integers(size, size=(2, 2)).tolist()
        color = int(rng.integers(30, 256))
        thickness = int(rng.choice([cv2.FILLED, cv2.FILLED, 1, 3, 8]))
        if kind == "ellipse":
            center = rng.normal(size / 2, size / 10, 2).astype(int).tolist()
            cv2.ellipse(image, center, rng.integers(5, 85, 2).tolist(), rng.uniform(0, 180), 0, 360, color, thickness)
        elif kind == "rectangle":
            cv2.rectangle(image, start, stop, color, thickness)
        elif kind == "line":
            cv2.line(image, start, stop, color, abs(thickness))
        else:
            draw_text(image, start[0] // 2, start[1], color, rng.uniform(0.3, 1.5), rng)
    return image


def compute_blob_radius(shape: tuple[int, ...], center: np.ndarray, axes: np.ndarray, rng: Generator) -> np.ndarray:
    """Return a field that is below 1 inside an irregular ellipse. Coordinates run from -1 to 1."""
    rows = np.linspace(-1, 1, shape[0], dtype=np.float32)[:, None]
    columns = np.linspace(-1, 1, shape[1], dtype=np.float32)
    radius = np.hypot((rows - center[0]) / axes[0], (columns - center[1]) / axes[1])
    return radius + rng.uniform(0, 0.12) * generate_smooth_field(shape, 5, rng)


def cut_out_blob(image: np.ndarray, rng: Generator) -> np.ndarray:
    """Keep an ellipse of `image` on black, so that a head's silhouette alone does not make a head."""
    image = resize(image, 160, 160)
    return image * (compute_blob_radius(image.shape, np.zeros(2), rng.uniform(0.6, 0.98, 2), rng) < 1)


def generate_body_section(rng: Generator) -> np.ndarray:
    """Return a drawing of an axial section of a trunk: fat, muscle, organs and a spine, but no skull."""
    shape = (128, 128)
    axes = rng.uniform([0.5, 0.8], [0.75, 0.98])
    radius = compute_blob_radius(shape, np.zeros(2), axes, rng)
    wall_radius = rng.uniform(0.75, 0.95)
    fat_level = rng.uniform(0.2, 1)
    image = np.where(np.abs(radius - wall_radius + 0.05) < 0.05, rng.uniform(0.2, 0.5), fat_level)
    organs = [(rng.uniform(-0.5, 0.5, 2) * axes, rng.uniform(0.15, 0.4, 2)) for _ in range(rng.integers(1, 4))]
    if rng.random() < 0.5:  # lungs or kidneys
        pair_axes = rng.uniform(0.15, 0.45, 2)
        organs += [(np.array([0.05, side * 0.45]) * axes, pair_axes) for side in (-1, 1)]
    organs += [(rng.uniform(-0.7, 0.7, 2) * axes, rng.uniform(0.03, 0.13, 2)) for _ in range(rng.integers(3, 20))]
    organs.append((np.array([0.4, 0]) * axes, rng.uniform(0.1, 0.15, 2)))
    for center, organ_axes in organs:
        is_inside = compute_blob_radius(shape, center, organ_axes, rng) < 1
        image[is_inside & (radius < wall_radius)] = rng.choice([0.03, rng.uniform(0.1, 0.7), rng.random()])
    texture = np.exp(rng.uniform(0, 0.2) * generate_smooth_field(shape, int(rng.integers(15, 70)), rng))
    return to_uint8(cv2.GaussianBlur(image * texture * (radius < 1), (0, 0), 0.7))


def scramble(head: np.ndarray, rng: Generator) -> np.ndarray:
    """Return a collage of patches of `head`: the texture of MRI without the anatomy."""
    head = resize(crop_to_foreground(head), 160, 160)
    weights = [generate_smooth_field(head.shape, 4, rng) for _ in range(4)]
    patches = [np.rot90(warp(resize(crop_randomly(head, 0.4, rng), 160, 160), 0.08, rng), turn) for turn in range(4)]
    collage = np.choose(np.argmax(weights, axis=0), patches)
    return cut_out_blob(collage, rng) if rng.random() < 0.6 else collage


class Layout(NamedTuple):
    """An image file's gray or RGB pixels, and the position of the slice in them."""

    pixels: np.ndarray
    box: Box


def make_plain_layout(image: np.ndarray) -> Layout:
    return Layout(image, Box.from_shape(image.shape))


def pad_layout(layout: Layout, widths: Iterable[int], color: Iterable[int]) -> Layout:
    """Add a border with `widths` at the top, bottom, left and right, in the RGB `color`."""
    top, bottom, left, right = map(int, widths)
    pixels = cv2.cvtColor(layout.pixels, cv2.COLOR_GRAY2RGB) if layout.pixels.ndim == 2 else layout.pixels
    pixels = cv2.copyMakeBorder(pixels, top, bottom, left, right, cv2.BORDER_CONSTANT, value=list(map(int, color)))
    return Layout(pixels, layout.box.translate(top, left))


def add_borders(image: np.ndarray, colors: Iterable[Iterable[int]], rng: Generator) -> Layout:
    """Add one border of 1 to 120 pixels for each of the RGB `colors`, innermost first."""
    layout = make_plain_layout(image)
    for color in colors:
        layout = pad_layout(layout, np.exp(rng.uniform(0, np.log(120), 4)), color)
    return layout


def sample_gray_color(rng: Generator) -> list[int]:
    return [int(rng.integers(256))] * 3


def add_side_bar(image: np.ndarray, rng: Generator) -> Layout:
    widths = rng.permutation([int(rng.integers(2, 100)), 0, 0, 0])
    return pad_layout(make_plain_layout(image), widths, sample_gray_color(rng))


def compress_layout(layout: Layout) -> Layout:
    return Layout(compress_as_jpeg(layout.pixels, 80), layout.box)


def render_figure(image: np.ndarray, rng: Generator) -> Layout:
    """Draw `image` in a matplotlib figure with axes, a title and sometimes a colour bar."""
    figure = Figure(figsize=(rng.uniform(4.5, 7), rng.uniform(4.5, 7)), dpi=100)
    axes = figure.add_subplot(title="Patient 12, slice 40", xlabel="x (pixels)")
    artist = axes.imshow(image, cmap="gray")
    if rng.random() < 0.5:
        figure.colorbar(artist)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    pixels = np.asarray(canvas.buffer_rgba())[..., :3]
    left, lower, right, upper = (round(coordinate) for coordinate in axes.get_window_extent().extents)
    return Layout(pixels, Box(len(pixels) - upper, len(pixels) - lower, left, right))


def render_screenshot(image: np.ndarray, rng: Generator) -> Layout:
    """Draw a viewer's window: `image` with corner text and a ruler, a toolbar, and a panel of thumbnails."""
    vertical_margin, horizontal_margin = rng.integers([10, 20], [90, 220]).tolist()
    viewport = np.pad(image, ((vertical_margin,) * 2, (horizontal_margin,) * 2))
    viewport = cv2.cvtColor(viewport, cv2.COLOR_GRAY2RGB)
    height, width = viewport.shape[:2]
    text_color = [(255, 255, 255), (255, 220, 0), (120, 200, 255)][rng.integers(3)]
    for left in (4, width - 90):
        for baseline in (14, 28, 42, height - 20, height - 6):
            draw_text(viewport, left, baseline, text_color, 0.35, rng)
    viewport[height // 4 : -height // 4, -8] = text_color
    viewport[height // 4 : -height // 4 : 10, -14:-8] = text_color

    toolbar_height, panel_width = rng.integers([30, 90], [70, 200]).tolist()
    level = int(rng.choice([25, 45, 70, 200, 240]))
    ink = (0, 0, 0) if level > 128 else (230, 230, 230)
    window = np.pad(viewport, ((toolbar_height, 22), (panel_width, 4), (0, 0)), constant_values=level)
    window[:toolbar_height] = np.linspace(level, 0.8 * level, toolbar_height)[:, None, None]
    for left in range(6, window.shape[1] - 30, 34):
        window[5:25, left : left + 20] = resize(generate_drawing(rng), 20, 20)[..., None]
    for top in range(toolbar_height + 6, height - 60, 92):
        window[top : top + 64, 10:74] = resize(image, 64, 64)[..., None]
        draw_text(window, 6, top + 78, ink, 0.35, rng)
    draw_text(window, 6, len(window) - 6, ink, 0.4, rng)
    box = Box.from_shape(image.shape).translate(toolbar_height + vertical_margin, panel_width + horizontal_margin)
    return Layout(window, box)


LAYOUTS: dict[str, Callable[[np.ndarray, Generator], Layout]] = {
    "inverted": lambda image, rng: make_plain_layout(255 - image),
    "white border": lambda image, rng: add_borders(image, [(255, 255, 255)], rng),
    "gray border": lambda image, rng: add_borders(image, [sample_gray_color(rng)], rng),
    "color border": lambda image, rng: add_borders(image, rng.integers(256, size=(1, 3)), rng),
    "nested borders": lambda image, rng: add_borders(image, rng.integers(256, size=(3, 3)), rng),
    "one-sided border": add_side_bar,
    "inverted with border": lambda image, rng: add_borders(255 - image, [sample_gray_color(rng)], rng),
    "figure": render_figure,
    "screenshot": render_screenshot,
    "JPEG with border": lambda image, rng: compress_layout(add_borders(image, rng.integers(256, size=(1, 3)), rng)),
    "JPEG alone": lambda image, rng: compress_layout(make_plain_layout(image)),  # the control for the previous layout
}
