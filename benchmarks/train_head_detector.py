"""Build btseg/weights/head_detector/model.onnx, and record its figures in results/head-detector.json.

    python benchmarks/train_head_detector.py train DATA BRATS SOURCES      fit and export the detector
    python benchmarks/train_head_detector.py evaluate DATA BRATS SOURCES   its error rates on the test split
    python benchmarks/train_head_detector.py layouts DATA                  Dice of unusual copies against plain slices

Rerun `layouts` whenever the slice model changes. The detector's README.md says what the directories must contain.
"""

import argparse
import os
import platform
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import head_images
import numpy as np
from head_images import ImageSets, augment, choose
from numpy.random import Generator
from PIL import Image

import btseg
from btseg.inference.head_detection import (
    DETECTOR_INPUT_SIZE,
    DETECTOR_PATH,
    generate_views,
    locate_head,
    make_detector_input,
)
from btseg.inference.head_layout import extract_region, find_content_boxes, is_single_object
from btseg.inference.predictor import NOT_A_HEAD_NOTE
from btseg.io.raster import min_max_normalize, read_image
from btseg.runs.onnx_runtime import OnnxModel
from btseg.runs.run_directory import get_shipped_run
from btseg.utils.files import JsonObject, read_json, write_json

RESULTS_PATH = Path(__file__).resolve().parent.parent / "results" / "head-detector.json"
# The activations of these layers are averaged over the image. The encoder ends at the last one.
FEATURE_LAYERS = ("1.0.bn1", "2.2.dw_mid.bn", "2.5.pw_exp.bn", "3.1.dw_mid.bn", "3.3.dw_mid.bn")
HEAD_COUNTS = {"figshare": 7000, "ixi": 4000, "brats": 1800, "brats with scalp": 1500, "phantoms": 1400}
OTHER_COUNTS = {
    "objects": 3500,
    "photographs": 3500,
    "cut-outs": 1500,
    "endoscopy": 1000,
    "hippocampus": 600,
    "radiology": 1200,
    "noise": 900,
    "drawings": 1500,
    "body sections": 1200,
    "scrambled heads": 1200,
    "inverted heads": 3000,
}
GENERATED_SOURCES = ("cut-outs", "noise", "drawings", "body sections", "scrambled heads")
HIDDEN_UNIT_COUNT = 128
L2_PENALTY = 0.05
VARIANCE_EPSILON = 1e-4
EPOCH_COUNT = 12
AVERAGED_EPOCH_COUNT = 4
SCORE_OFFSET = 1.0  # added to the logit, because rejecting a head is the worse error; chosen on the validation split
BATCH_SIZE = 32


def sample_image(images: ImageSets, split: str, source: str, rng: Generator) -> np.ndarray:
    """Draw one image of `source`, which is either a key of `images` or generated from them."""
    match source:
        case "brats with scalp":
            return head_images.add_scalp(choose(images[split, "brats"], rng), rng)
        case "cut-outs":
            photograph = choose(images[split, str(rng.choice(["photographs", "photographs", "endoscopy"]))], rng)
            return head_images.cut_out_blob(photograph, rng)
        case "noise":
            return head_images.generate_noise(rng)
        case "drawings":
            return head_images.generate_drawing(rng)
        case "body sections":
            return head_images.generate_body_section(rng)
        case "scrambled heads":
            return head_images.scramble(choose(images[split, str(rng.choice(["figshare", "ixi"]))], rng), rng)
        case "inverted heads":
            return sample_image(images, split, str(rng.choice(list(HEAD_COUNTS))), rng)
        case "radiology":
            image = head_images.crop_randomly(choose(images[split, source], rng), 0.15, rng)
            return head_images.warp(image, rng.uniform(0, 0.04), rng)
        case "photographs":
            return head_images.crop_randomly(choose(images[split, source], rng), float(rng.choice([0, 0.3])), rng)
        case _:
            return choose(images[split, source], rng)


def generate_training_inputs(images: ImageSets, source: str, count: int, rng: Generator) -> Iterator[np.ndarray]:
    """Yield detector inputs of `source`, framed as either path of `locate_head` frames them."""
    for _ in range(count):
        image = min_max_normalize(augment(sample_image(images, "train", source, rng), rng))
        if source == "inverted heads" or (source in OTHER_COUNTS and rng.random() < 0.25):
            image = 1 - image
        if rng.random() < 0.5:
            boxes = find_content_boxes(image)
            index = 0 if source in HEAD_COUNTS else rng.integers(len(boxes))
            image = extract_region(image, boxes[index]).object_pixels
        yield make_detector_input(image)


def list_candidate_inputs(image: np.ndarray) -> list[np.ndarray]:
    """Return every detector input that `locate_head` may score for `image`."""
    image = min_max_normalize(image)
    candidates = [image] if is_single_object(image) else []
    for content in find_content_boxes(image):
        candidates += [object_pixels for _, object_pixels in generate_views(image, content)]
    return [make_detector_input(candidate) for candidate in candidates]


def round_to_float16(values: np.ndarray) -> np.ndarray:
    """Round kernels, so that the ONNX exporter stores them at half the size."""
    return values.astype(np.float16).astype(np.float32) if values.ndim > 1 else values.astype(np.float32)


def build_feature_extractor() -> Any:
    """Return the frozen, truncated ImageNet encoder, whose output has the shape (images, 1, 1, features)."""
    from btseg.backend import import_keras
    from btseg.model.encoders import build_mobilenet_v4, download_pretrained_weights, load_encoder_weights

    keras = import_keras()
    inputs = keras.Input((DETECTOR_INPUT_SIZE, DETECTOR_INPUT_SIZE, 1))
    encoder = keras.Model(inputs, build_mobilenet_v4(inputs)[-1])
    load_encoder_weights(encoder, download_pretrained_weights("mobilenetv4"))
    encoder.set_weights([round_to_float16(weights) for weights in encoder.get_weights()])
    activations = {id(layer.input): layer.output for layer in encoder.layers if isinstance(layer, keras.layers.ReLU)}
    feature_maps = [activations[id(encoder.get_layer(f"timm-blocks.{name}").output)] for name in FEATURE_LAYERS]
    pooled = [keras.layers.GlobalAveragePooling2D(keepdims=True)(feature_map) for feature_map in feature_maps]
    return keras.Model(inputs, keras.layers.Concatenate()(pooled))


def run_model(model: OnnxModel, inputs: list[np.ndarray]) -> np.ndarray:
    batches = (np.stack(inputs[start : start + BATCH_SIZE]) for start in range(0, len(inputs), BATCH_SIZE))
    return np.concatenate([model.predict_on_batch(batch)[0][:, 0, 0] for batch in batches])


class Features(NamedTuple):
    values: np.ndarray  # (inputs, features)
    is_head: np.ndarray  # (inputs,)


def compute_training_features(model: OnnxModel, images: ImageSets) -> Features:
    rng = np.random.default_rng(1)
    counts = HEAD_COUNTS | OTHER_COUNTS
    values = np.concatenate(
        [
            run_model(model, list(generate_training_inputs(images, source, count, rng)))
            for source, count in counts.items()
        ]
    )
    return Features(values, np.repeat([source in HEAD_COUNTS for source in counts], list(counts.values())))


def generate_split_images(images: ImageSets, split: str) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the source and pixels of each image of `split`, of augmented copies of heads, and of generated images."""
    rng = np.random.default_rng(list(split.encode()))
    for (image_split, source), members in images.items():
        if image_split == split:
            yield from ((source, image) for image in members)
    for source in ("figshare", "lgg with tumor"):
        for _ in range(400):
            yield f"{source}, augmented", augment(sample_image(images, split, source, rng), rng)
    for source in GENERATED_SOURCES:
        for _ in range(100):
            yield source, sample_image(images, split, source, rng)


def build_detector(extractor: Any, features: Features) -> Any:
    """Fit a perceptron with one hidden layer to `features`, and return it on top of `extractor` as a Keras model."""
    from sklearn.neural_network import MLPClassifier

    from btseg.backend import import_keras

    keras = import_keras()
    mean = features.values.mean(axis=0)
    variance = features.values.var(axis=0)
    standardized = (features.values - mean) / np.sqrt(variance + VARIANCE_EPSILON)
    classifier = MLPClassifier(HIDDEN_UNIT_COUNT, alpha=L2_PENALTY, batch_size=256, random_state=0)
    rng = np.random.default_rng(2)
    snapshots = []
    for _ in range(EPOCH_COUNT):
        order = rng.permutation(len(standardized))
        classifier.partial_fit(standardized[order], features.is_head[order], classes=[False, True])
        snapshots.append([weights.copy() for weights in (*classifier.coefs_, *classifier.intercepts_)])
    hidden_kernel, output_kernel, hidden_bias, output_bias = (
        round_to_float16(np.mean(weights, axis=0)) for weights in zip(*snapshots[-AVERAGED_EPOCH_COUNT:])
    )

    normalization = keras.layers.BatchNormalization(epsilon=VARIANCE_EPSILON)
    hidden_layer = keras.layers.Conv2D(HIDDEN_UNIT_COUNT, 1)
    output_layer = keras.layers.Conv2D(1, 1)
    scores = output_layer(keras.layers.ReLU()(hidden_layer(normalization(extractor.output))))
    normalization.set_weights([np.ones_like(mean), np.zeros_like(mean), mean, variance])
    hidden_layer.set_weights([hidden_kernel[None, None], hidden_bias])
    output_layer.set_weights([output_kernel[None, None], output_bias + SCORE_OFFSET])
    return keras.Model(extractor.input, scores)


def summarize_validation(images: ImageSets) -> JsonObject:
    """Count the validation errors of the exported detector at several thresholds of its score."""
    detector = OnnxModel(DETECTOR_PATH)
    head_scores: list[float] = []
    other_scores: list[float] = []
    for source, image in generate_split_images(images, "validation"):
        scores = other_scores if source in OTHER_COUNTS else head_scores
        scores.append(float(run_model(detector, list_candidate_inputs(image)).max()))
    return {
        "heads": len(head_scores),
        "other_images": len(other_scores),
        "thresholds": {
            str(threshold): {
                "heads_rejected": sum(score <= threshold for score in head_scores),
                "other_images_accepted": sum(score > threshold for score in other_scores),
            }
            for threshold in (-4, -2, 0, 2, 4)
        },
    }


def train_detector(images: ImageSets) -> JsonObject:
    from btseg.runs.onnx_export import convert_to_onnx

    extractor = build_feature_extractor()
    with TemporaryDirectory() as directory:
        extractor_path = Path(directory, "extractor.onnx")
        extractor_path.write_bytes(convert_to_onnx(extractor))
        features = compute_training_features(OnnxModel(extractor_path), images)
    DETECTOR_PATH.write_bytes(convert_to_onnx(build_detector(extractor, features)))
    return {
        "data": "the training split; see head_images.py. LGG and Figshare's folds 1 and 2 are not in it",
        "head_inputs": HEAD_COUNTS,
        "other_inputs": OTHER_COUNTS,
        "bytes": DETECTOR_PATH.stat().st_size,
        "validation": summarize_validation(images),
    }


def count_outcomes(images: Iterable[np.ndarray]) -> dict[str, int]:
    """Count the images in which `locate_head` finds no head, a plain slice, or a slice that it has to change."""
    counts = dict.fromkeys(("images", "rejected", "unchanged", "changed"), 0)
    for image in map(min_max_normalize, images):
        view = locate_head(image)
        counts["images"] += 1
        counts["rejected" if view is None else "unchanged" if view.image is image else "changed"] += 1
    return counts


def evaluate_detector(images: ImageSets, data_directory: Path) -> JsonObject:
    test_images = defaultdict(list)
    for source, image in generate_split_images(images, "test"):
        test_images[source].append(image)
    outcomes = {source: count_outcomes(members) for source, members in test_images.items()}
    other_sources = {*OTHER_COUNTS, "scikit-image"}
    return {
        "data": "the test split: Figshare's fold 1, LGG's hospital DU, and unseen patients or files of other sources",
        "heads": {source: counts for source, counts in outcomes.items() if source not in other_sources},
        "other_images": {source: counts for source, counts in outcomes.items() if source in other_sources},
        "all_splits": {
            name: count_outcomes(map(read_image, sorted(data_directory.glob(f"{name}/images/*.png"))))
            for name in ("figshare", "tumor-free")
        },
    }


def compare_layouts(data_directory: Path, slice_count: int) -> JsonObject:
    """Predict plain slices and their copies in each layout, and score each copy's mask against the plain one's."""
    rng = np.random.default_rng(3)
    test_paths = head_images.list_figshare_files(data_directory)["test"]
    slices = [head_images.read_gray(test_paths[index]) for index in rng.permutation(len(test_paths))[:slice_count]]
    plain_masks, plain_types = predict_images(slices)
    layouts = {}
    for name, apply_layout in head_images.LAYOUTS.items():
        copies = [apply_layout(image, rng) for image in slices]
        masks, types = predict_images([copy.pixels for copy in copies])
        scores = []
        for copy, mask, plain_mask in zip(copies, masks, plain_masks):
            expected = np.zeros_like(mask)
            expected[copy.box.slices] = (
                head_images.resize(plain_mask * np.uint8(255), copy.box.height, copy.box.width) > 127
            )
            total_area = np.count_nonzero(mask) + np.count_nonzero(expected)
            scores.append(float(2 * np.count_nonzero(mask & expected) / total_area) if total_area else 1.0)
        layouts[name] = {
            "mean_dice": float(np.mean(scores)),
            "min_dice": min(scores),
            "dice_below_0.8": sum(score < 0.8 for score in scores),
            "other_type": sum(first != second for first, second in zip(types, plain_types)),
            "rejected": types.count(NOT_A_HEAD_NOTE),
        }
    return {
        "data": f"{len(slices)} random slices of Figshare's fold 1",
        "slice_model": get_shipped_run("slice").digest,
        "layouts": layouts,
    }


def predict_images(images: list[np.ndarray]) -> tuple[list[np.ndarray], list[str | None]]:
    """Return the mask that `btseg.predict` writes for each image, and its note or else its tumour type."""
    with TemporaryDirectory() as directory:
        paths = [Path(directory, f"{index}.bmp") for index in range(len(images))]
        for path, image in zip(paths, images):
            Image.fromarray(image).save(path)
        output_directory = Path(directory, "predictions")
        rows = {row["case"]: row for row in btseg.predict(paths, output_directory)}
        masks = [read_image(output_directory / f"{path.stem}.png") > 0 for path in paths]
    return masks, [rows[path.stem]["note"] or rows[path.stem]["tumor_type"] for path in paths]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    for name in ("train", "evaluate"):
        command = commands.add_parser(name)
        for directory in ("data", "brats", "sources"):
            command.add_argument(directory, type=Path)
    command = commands.add_parser("layouts")
    command.add_argument("data", type=Path)
    command.add_argument("--slices", type=int, default=60, help="slices per layout (default: %(default)s)")
    arguments = parser.parse_args()

    if arguments.command == "layouts":
        usage = f"DATA --slices {arguments.slices}"
        record = compare_layouts(arguments.data, arguments.slices)
    else:
        usage = "DATA BRATS SOURCES"
        images = head_images.load_heads(arguments.data, arguments.brats, arguments.sources)
        images |= head_images.load_other_images(arguments.data, arguments.sources)
        record = train_detector(images) if arguments.command == "train" else evaluate_detector(images, arguments.data)
    results = read_json(RESULTS_PATH) if RESULTS_PATH.exists() else {}
    results[arguments.command] = {
        "command": f"python benchmarks/train_head_detector.py {arguments.command} {usage}",
        "hardware": f"{os.process_cpu_count()} {platform.machine()} CPU cores",
        **record,
    }
    write_json(RESULTS_PATH, results)


if __name__ == "__main__":
    main()
