"""Atomic writes and the validation of recipe names and keys."""

import pytest

from btseg.config.presets import RECIPES, make_recipe
from btseg.errors import BtsegError
from btseg.utils.files import atomic_write, write_text


@pytest.mark.parametrize(
    "stem, suffix",
    [("a" * 251, ".png"), ("a" * 248, ".nii.gz"), ("脳" * 83, ".png"), ("a." * 124 + "b", ".keras")],
    ids=["ascii", "double suffix", "multibyte", "many dots"],
)
def test_atomic_write_accepts_longest_file_names(tmp_path, stem, suffix):
    path = tmp_path / f"{stem}{suffix}"
    with atomic_write(path) as temp_path:
        assert temp_path.name.endswith(suffix)
        temp_path.write_text("contents")
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "contents"


def test_atomic_writes_to_names_with_same_ending_do_not_collide(tmp_path):
    ending = "x" * 100
    with atomic_write(tmp_path / f"a{ending}") as first_path, atomic_write(tmp_path / f"b{ending}") as second_path:
        first_path.write_text("first")
        second_path.write_text("second")
    assert (tmp_path / f"a{ending}").read_text() == "first"
    assert (tmp_path / f"b{ending}").read_text() == "second"


@pytest.mark.parametrize(
    "relative_path", ["a" * 300, "missing/note.txt", "file/note.txt"], ids=["long", "missing", "file"]
)
def test_unwritable_path_raises_btseg_error_and_leaves_no_file(tmp_path, relative_path):
    (tmp_path / "file").touch()
    with pytest.raises(BtsegError, match=f"{relative_path}: cannot be written"):
        write_text(tmp_path / relative_path, "contents")
    assert list(tmp_path.iterdir()) == [tmp_path / "file"]


@pytest.mark.parametrize("name", RECIPES)
def test_recipe_name_is_case_insensitive(name):
    for kind in RECIPES[name]:
        assert make_recipe(name.upper(), kind) == make_recipe(name, kind)


@pytest.mark.parametrize(
    "key, expected_suggestion",
    [("epocs", "epochs"), ("EPOCHS", "epochs"), ("batchsize", "batch_size"), ("learning-rate", "learning_rate")],
)
def test_misspelled_key_suggests_near_match(key, expected_suggestion):
    with pytest.raises(BtsegError, match=f"did you mean '{expected_suggestion}'"):
        make_recipe(**{key: 1})


@pytest.mark.parametrize("key", ["classes", "weights", "steps", "labels", "patience"])
def test_unrelated_key_lists_valid_keys_without_suggestion(key):
    with pytest.raises(BtsegError, match=f"^unknown key '{key}'; choose from .*epochs"):
        make_recipe(**{key: 1})
