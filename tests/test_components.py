"""Users' losses, networks and transforms: their names, their import, their hash and their validation."""

import functools
import os
import sys

import albumentations as A
import numpy as np
import pytest
from helpers import run_cli
from hypothesis import given, settings
from hypothesis import strategies as st

from btseg.augmentation.transforms import TRANSFORMS, build_augmentation_pipeline
from btseg.backend import import_keras
from btseg.config.presets import make_recipe
from btseg.config.recipe import RECIPE_KEYS, Recipe
from btseg.config.registry import (
    BUILT_IN_NAMES,
    describe_components,
    has_object_components,
    make_component_paths_absolute,
    resolve_component,
    strip_component_directories,
)
from btseg.errors import BtsegError
from btseg.losses import get_loss_function, make_loss
from btseg.model.unet import NETWORKS, UNetFeatures, build_model
from btseg.training.component_validation import validate_components

keras = import_keras()
ops = keras.ops
IMAGE_AXES = (1, 2, 3)


@pytest.fixture
def project_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path


def get_digest(recipe):
    (record,) = describe_components(recipe).values()
    return record["sha256"]


def test_built_in_names_match_the_implementations():
    assert set(BUILT_IN_NAMES["augment"]) == set(TRANSFORMS)
    assert set(BUILT_IN_NAMES["network"]) == set(NETWORKS)
    for name in BUILT_IN_NAMES["loss"]:
        assert callable(get_loss_function(name, make_recipe()))


@pytest.mark.parametrize(
    "name",
    [
        "My.py:Tversky",
        "pkg.mri:Loss",
        r"C:\Users\Jo Doe\thesis.py:f",
        "/drive/My Drive/c++, v2/mri.py:f",
        "../thèse.py:Losses.tversky",
    ],
)
def test_component_name_is_preserved_within_a_list(name):
    recipe = make_recipe(loss=f"BCE, {name}+dice")
    assert recipe.loss == ("bce", name, "dice")
    assert make_recipe(**recipe.model_dump(mode="json", include=set(RECIPE_KEYS))) == recipe


@settings(max_examples=50, derandomize=True, deadline=None)
@given(
    directories=st.lists(st.text("aZé +,.-()", max_size=6), min_size=1, max_size=3),
    separator=st.sampled_from([" ", "+", ",", " , "]),
)
def test_absolute_paths_survive_any_separator(directories, separator):
    names = [f"/{directory}/file{index}.py:Name" for index, directory in enumerate(directories)]
    assert make_recipe(augment=separator.join(["flip", *names])).augment == ("flip", *names)


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"loss": "tversky"}, "unknown name 'tversky'.*file.py:name"),
        ({"loss": "thesis.py"}, "file.py:name"),
        ({"augment": "flipp"}, "did you mean 'flip'"),
        ({"network": "compact,unet_a"}, "expected one network, got 2"),
        ({"loss": 3}, "got int"),
        ({"classes": 3}, "unknown key 'classes'; choose from"),
        ({"weights": "x"}, "unknown key 'weights'; choose from"),
    ],
)
def test_invalid_name_is_rejected_with_a_remedy(overrides, expected_message):
    with pytest.raises(BtsegError, match=expected_message):
        make_recipe(**overrides)


def test_constructing_a_recipe_imports_nothing(project_directory):
    (project_directory / "unimported.py").write_text("open('imported', 'w').close()\ndef f(): pass")
    recipe = make_recipe(loss="unimported.py:f", network="unimported:f")
    assert Recipe(**recipe.model_dump(mode="json")) == recipe
    assert not (project_directory / "imported").exists()
    describe_components(recipe)
    assert (project_directory / "imported").exists()


@pytest.mark.parametrize("name", ["edited.py:get_alpha", "edited:get_alpha"])
def test_editing_an_imported_helper_changes_the_hash_and_the_code(project_directory, monkeypatch, name):
    monkeypatch.delitem(sys.modules, "edited_constants", raising=False)
    (project_directory / "edited.py").write_text("from edited_constants import ALPHA\ndef get_alpha(): return ALPHA")
    digests = set()
    for alpha in (0.3, 0.7):
        (project_directory / "edited_constants.py").write_text(f"ALPHA = {alpha}")
        digests.add(get_digest(make_recipe(loss=name)))
        assert resolve_component("loss", name)() == alpha
    assert len(digests) == 2


def test_edit_during_a_run_is_not_imported(project_directory):
    path = project_directory / "thesis.py"
    path.write_text("def f(): return 1")
    describe_components(make_recipe(loss="thesis.py:f"))
    path.write_text("def f(): return 2")
    assert resolve_component("loss", "thesis.py:f")() == 1


def test_record_does_not_depend_on_directory_or_line_endings(project_directory):
    records = []
    for directory_name, content in {
        "unix": b"def f():\n  pass\n",
        "My PC": b"\xef\xbb\xbfdef f():\r\n  pass\r\n",
    }.items():
        directory = project_directory / directory_name
        directory.mkdir()
        (directory / "thesis.py").write_bytes(content)
        overrides = make_component_paths_absolute({"loss": "bce thesis.py:f"}, directory)
        assert strip_component_directories(overrides) == {"loss": ["bce", "thesis.py:f"]}
        records.append(describe_components(make_recipe(**overrides)))
    assert records[0] == records[1]
    assert "def f():" in records[0]["thesis.py:f"]["source"]


@pytest.mark.parametrize(
    ("source", "name", "expected_message"),
    [
        ("", "absent.py:f", "there is no file"),
        ("", "absent_package.losses:f", "No module named 'absent_package'"),
        ("def tversky(): pass", "thesis.py:Tversky", "did you mean 'tversky'"),
        ("x = 1\n1 / 0", "thesis.py:f", "ZeroDivisionError in thesis.py, line 2"),
        ("def f(:", "thesis.py:f", "SyntaxError.*thesis.py, line 1"),
        ("raise SystemExit(0)", "thesis.py:f", "SystemExit"),
        ("", "f@0123456789ab", "another Python process"),
    ],
)
def test_import_failure_names_the_cause(project_directory, source, name, expected_message):
    (project_directory / "thesis.py").write_text(source)
    with pytest.raises(BtsegError, match=f"loss={name}: .*{expected_message}"):
        describe_components(make_recipe(loss=name))


def make_weighted_loss(weight):
    return lambda y_true, logits: weight * ops.mean(ops.square(y_true - ops.sigmoid(logits)), IMAGE_AXES)


class Offset(A.ImageOnlyTransform):
    def __init__(self, amount=0.5, p=1):
        super().__init__(p=p)
        self.offset = amount

    def apply(self, image, **params):
        return image + self.offset


@pytest.mark.parametrize(
    "make_component",
    [
        make_weighted_loss,
        Offset,
        lambda value: functools.partial(make_weighted_loss, weight=value),
        lambda value: A.Sequential([A.HorizontalFlip(p=value)]),
        lambda value: make_weighted_loss(np.full(3, value)),
        lambda value: make_weighted_loss(ops.convert_to_tensor([value])),
    ],
)
def test_object_name_depends_on_its_arguments_only(make_component):
    first, same, other = (make_recipe(augment=make_component(value)) for value in (0.3, 0.3, 0.7))
    assert first == same
    assert first != other
    assert has_object_components(first)


def test_object_name_is_equal_in_a_fresh_process():
    script = (
        "from btseg.config.presets import make_recipe\n"
        "import albumentations as A\n"
        "class Noise(A.ImageOnlyTransform): pass\n"
        "NAMES = {'a', 'b', 'c'}\n"
        "class Loss:\n"
        "    def __call__(self, y_true, logits): return [name in {'x', 'y', 'z'} for name in NAMES]\n"
        "print(make_recipe(loss=Loss(), augment=[Noise(), A.OneOf([A.Affine(), Noise()])]))"
    )
    outputs = {
        run_cli("-c", script, program=sys.executable, env=os.environ | {"PYTHONHASHSEED": seed}).stdout for seed in "12"
    }
    assert len(outputs) == 1


def test_callback_name_ignores_the_state_that_training_changes():
    class EpochCounter(keras.callbacks.Callback):
        def __init__(self, step=1):
            super().__init__()
            self.step = step
            self.count = 0

    callback = EpochCounter()
    recipe = make_recipe(callbacks=callback)
    callback.count = 5
    callback.set_params({"epochs": 3})
    assert make_recipe(callbacks=callback) == recipe
    assert make_recipe(callbacks=EpochCounter(step=2)) != recipe


def test_user_loss_is_added_to_built_in_losses():
    labels = np.ones((2, 4, 4, 1), np.uint8)
    logits = np.zeros(labels.shape, np.float32)
    losses = make_loss(make_recipe(loss=["bce", make_weighted_loss(4)]))(labels, logits)
    assert np.allclose(losses, np.log(2) + 1)


def build_strided_network(images, recipe):
    decoder = keras.layers.Conv2D(recipe.width, 3, 4, "same")(images)
    return UNetFeatures(decoder, keras.layers.MaxPooling2D()(decoder))


@pytest.mark.parametrize("crop", [False, True])
def test_user_network_gets_full_size_heads(crop):
    model = build_model(make_recipe("fast", "volume", network=build_strided_network, size=32, crop=crop), class_count=2)
    mask_logits, type_logits = model(np.zeros((1, 32, 32, 4), np.float32))
    assert tuple(mask_logits.shape) == (1, 32, 32, 3)
    assert tuple(type_logits.shape) == (1, 2)


def add_random_offset(image, mask, rng):
    return image.astype(np.float64) + rng.uniform(0.4, 0.6), mask


@pytest.mark.parametrize("transform", [Offset, Offset(), functools.partial(Offset, 0.5), add_random_offset])
def test_user_transform_is_applied_reproducibly(transform):
    names = make_recipe(augment=["flip", transform]).augment
    image = np.linspace(0, 1, 64, dtype=np.float32).reshape(8, 8, 1)
    first, second = (build_augmentation_pipeline(names, seed=1)(image, np.zeros((8, 8), np.uint8))[0] for _ in range(2))
    assert first.dtype == np.float32
    assert first.mean() == pytest.approx(1, abs=0.1)
    assert np.array_equal(first, second)


def test_valid_components_pass_validation():
    validate_components(
        make_recipe(
            size=16,
            loss=make_weighted_loss(1),
            network=build_strided_network,
            augment=["albumentations:Sharpen", add_random_offset],
        )
    )


@pytest.mark.parametrize(
    ("key", "component", "expected_message"),
    [
        ("loss", lambda y_true, logits: ops.mean(logits), "one value for each image"),
        ("loss", lambda y_true, logits: ops.sum(logits, IMAGE_AXES) / ops.sum(y_true, IMAGE_AXES), "not finite"),
        ("loss", lambda y_true, logits: ops.mean(ops.cast(logits > 0, "float32"), IMAGE_AXES), "(?i)no gradient"),
        ("loss", lambda y_true: y_true, "TypeError"),
        ("network", lambda images: keras.Model(images, keras.layers.ReLU()(images)), "expected feature maps"),
        ("network", lambda images: keras.layers.Conv2D(2, 3)(images), "14 × 14 pixels"),
        ("network", keras.layers.ReLU(), "expected a function that creates the layers"),
        ("augment", lambda image, mask, rng: image, "expected the pair"),
        ("augment", lambda image, mask, rng: (image[1:], mask[1:]), "keep the shapes"),
        ("augment", lambda image, mask, rng: (image, mask // 2), "nearest-neighbour"),
        ("augment", lambda image: image, r"expected a function of \(image, mask, rng\)"),
    ],
)
def test_faulty_component_fails_validation(key, component, expected_message):
    with pytest.raises(BtsegError, match=expected_message) as error_info:
        validate_components(make_recipe("fast", "volume", size=16, **{key: component}))
    assert str(error_info.value).startswith(f"{key}=")


def test_backend_is_selected_before_a_component_is_imported(tmp_path):
    path = tmp_path / "probe.py"
    path.write_text("import os\n\nBACKEND = os.environ['KERAS_BACKEND']\n\n\ndef get_backend():\n    return BACKEND\n")
    script = "import sys; from btseg.config.registry import resolve_component as r; print(r('loss', sys.argv[1])())"
    environment = {name: value for name, value in os.environ.items() if name != "KERAS_BACKEND"}
    result = run_cli("-c", script, f"{path}:get_backend", program=sys.executable, env=environment)
    assert result.stdout.strip() == "tensorflow"
