"""Splitting several data sets as one, and keeping patients and copies of an image in one set."""

import hashlib
import shutil
from collections import Counter, defaultdict

import numpy as np
import pytest
from PIL import Image

import btseg
from btseg.config.presets import make_recipe
from btseg.data.dataset import find_cases
from btseg.data.discovery import get_dataset_name
from btseg.data.duplicates import find_duplicate_groups
from btseg.data.phantoms import generate_phantom_slice, write_phantom_slices, write_phantom_volumes
from btseg.data.splits import get_patient_key, split_by_patient, split_by_slice, split_cases
from btseg.utils.files import write_csv

ALL_SPLITS = {"train", "val", "test"}


def build_recipe(name="fast", **overrides):
    return make_recipe(name).model_copy(update=overrides)


def write_dataset(directory, patients, slice_index=0, folds=None, patient_format="P{}"):
    """Write one slice for each of `patients`, named 1, 2 and so on. `folds` are assigned in rotation."""
    rows = []
    for subdirectory in ("images", "masks"):
        (directory / subdirectory).mkdir(parents=True)
    for number, patient in enumerate(patients, start=1):
        image, mask = generate_phantom_slice(patient, slice_index, size=96)
        Image.fromarray(image).save(directory / f"images/{number}.png")
        Image.fromarray(mask).save(directory / f"masks/{number}.png")
        fold = folds[number % len(folds)] if folds else None
        rows.append({"image": number, "patient": patient_format.format(patient), "fold": fold})
    write_csv(directory / "slices.csv", rows)
    return directory


def select_dataset(split_by_case, dataset_name):
    prefix = f"{dataset_name}/"
    return {name.removeprefix(prefix): split for name, split in split_by_case.items() if name.startswith(prefix)}


def count_splits_per_group(cases, split_by_case, get_group):
    splits_by_group = defaultdict(set)
    for case in cases:
        if case.name in split_by_case:
            splits_by_group[get_group(case)].add(split_by_case[case.name])
    return [len(splits) for splits in splits_by_group.values()]


def test_sequence_of_one_directory_equals_the_directory(slice_directory):
    assert find_cases([slice_directory]) == find_cases(slice_directory)
    assert find_cases([slice_directory, slice_directory / "images/.."]) == find_cases(slice_directory)


def test_equal_names_in_different_directories_do_not_collide(tmp_path):
    directories = [write_dataset(tmp_path / "a/data", [0]), write_dataset(tmp_path / "b/data", [1])]
    assert [(case.name, case.patient) for case in find_cases(directories)] == [("data/1", "P0"), ("data-2/1", "P1")]


def test_invalid_directory_combinations_are_refused(tmp_path):
    slice_directory = write_dataset(tmp_path / "slices", [0])
    with pytest.raises(btseg.BtsegError, match="data is empty"):
        find_cases([])
    with pytest.raises(btseg.BtsegError, match="slices: is inside"):
        find_cases([tmp_path, slice_directory])
    with pytest.raises(btseg.BtsegError, match="contains slices, and .* contains volumes"):
        find_cases([slice_directory, write_phantom_volumes(tmp_path / "volumes", patient_count=1)])


@pytest.mark.parametrize("overrides", [{}, {"fold": 2}, {"folds": 3}, {"split": "slice"}])
def test_each_directory_keeps_its_own_split(tmp_path, overrides):
    directories = [write_dataset(tmp_path / "large", range(20)), write_dataset(tmp_path / "small", range(20, 25))]
    recipe = build_recipe(**overrides)
    split_by_case = split_cases(find_cases(directories), recipe)
    for directory in directories:
        assert select_dataset(split_by_case, directory.name) == split_cases(find_cases(directory), recipe)
        assert set(select_dataset(split_by_case, directory.name).values()) == ALL_SPLITS


@pytest.mark.parametrize("folds", [(1, 2, 3), (0, 1, 2, 3)])
def test_directory_without_folds_gets_the_folds_of_the_others(tmp_path, folds):
    with_folds = write_dataset(tmp_path / "with-folds", range(12), folds=folds)
    cases = find_cases([with_folds, write_dataset(tmp_path / "without-folds", range(12, 24))])
    test_counts = Counter()
    for fold in folds:
        recipe = build_recipe(fold=fold, folds=40)
        split_by_case = split_cases(cases, recipe)
        assert select_dataset(split_by_case, "with-folds") == split_cases(find_cases(with_folds), recipe)
        assert set(select_dataset(split_by_case, "without-folds").values()) == ALL_SPLITS
        test_counts.update(name for name, split in split_by_case.items() if split == "test")
    assert test_counts == {case.name: 1 for case in cases}


def test_split_error_names_the_data_set(tmp_path):
    cases = find_cases([write_dataset(tmp_path / "large", range(5)), write_dataset(tmp_path / "small", [5, 6])])
    with pytest.raises(btseg.BtsegError, match="data set small: .*at least 3 patients"):
        split_cases(cases, build_recipe())


def test_patient_in_two_directories_is_in_one_set(tmp_path, capsys):
    first = write_dataset(tmp_path / "first", range(15))
    second = write_dataset(tmp_path / "second", range(5, 25), slice_index=1, patient_format="p{:03}")
    cases = find_cases([first, second])
    split_by_case = split_cases(cases, build_recipe())
    assert "patient IDs are in several data sets" in capsys.readouterr().err
    assert max(count_splits_per_group(cases, split_by_case, lambda case: int(case.patient[1:]))) == 1
    for name, split in split_cases(find_cases(first), build_recipe()).items():
        assert split_by_case.get(f"first/{name}") in ((split,) if split == "test" else (split, None))


@pytest.mark.parametrize("variant", ["ZOË 7", "Zoe\u0308 7", "Zoë\u00a07", "Zoë  007"])
def test_patient_id_variants_have_one_key(variant):
    assert get_patient_key(variant) == get_patient_key("Zoë 7")


def test_zero_padded_ids_are_one_patient(tmp_path):
    write_dataset(tmp_path, range(20))
    patient_ids = [str(number) for number in range(10)] + [f"{number:03}" for number in range(10)]
    rows = [{"image": number, "patient": patient} for number, patient in enumerate(patient_ids, start=1)]
    write_csv(tmp_path / "slices.csv", rows)
    cases = find_cases(tmp_path)
    assert count_splits_per_group(cases, split_by_patient(cases), lambda case: int(case.patient)) == [1] * 10
    assert "from 10 patients" in str(btseg.check(tmp_path))
    assert btseg.check(tmp_path).notes == ["Patient IDs such as 0 and 000 are treated as one patient"]


COPY_WRITERS = {
    "exact": lambda image, stem: image.save(f"{stem}.png"),
    "jpeg": lambda image, stem: image.save(f"{stem}.jpg", quality=90),
    "enlarged": lambda image, stem: image.resize((200, 200)).save(f"{stem}.png"),
    "reduced": lambda image, stem: image.resize((72, 72)).save(f"{stem}.png"),
    "16-bit": lambda image, stem: Image.fromarray(np.asarray(image, np.uint16) * 7 + 100).save(f"{stem}.tif"),
}
ORIGINAL_COUNT = 10


def write_dataset_with_copies(directory, copy_kind="jpeg"):
    """Write cases 1 to 10, and tumour-free copies of their images as cases 11 to 20 under other patient IDs."""
    write_dataset(directory, range(ORIGINAL_COUNT))
    rows = []
    for number in range(1, ORIGINAL_COUNT + 1):
        with Image.open(directory / f"images/{number}.png") as image:
            COPY_WRITERS[copy_kind](image, directory / f"images/{number + ORIGINAL_COUNT}")
        rows.append({"image": number, "patient": f"P{number}"})
        rows.append({"image": number + ORIGINAL_COUNT, "patient": f"Q{number}", "tumor_type": "none"})
    write_csv(directory / "slices.csv", rows)
    return directory


def get_original_number(case):
    return int(case.name) % ORIGINAL_COUNT


@pytest.mark.parametrize("split", ["patient", "slice"])
@pytest.mark.parametrize("copy_kind", COPY_WRITERS)
def test_copies_are_in_one_set(tmp_path, capsys, copy_kind, split):
    cases = find_cases(write_dataset_with_copies(tmp_path, copy_kind))
    split_by_case = split_cases(cases, build_recipe(split=split))
    assert count_splits_per_group(cases, split_by_case, get_original_number) == [1] * ORIGINAL_COUNT
    assert set(split_by_case.values()) == ALL_SPLITS
    assert capsys.readouterr().err.count("10 cases are exact or near copies") == 1


def test_copies_do_not_move_other_cases_or_change_the_test_set(tmp_path, capsys):
    cases = find_cases(write_dataset_with_copies(tmp_path))
    unfiltered_split = split_by_patient(cases)
    split_by_case = split_cases(cases, build_recipe(), warn=False)
    assert split_by_case.items() < unfiltered_split.items()
    assert all(name in split_by_case for name, split in unfiltered_split.items() if split == "test")
    assert capsys.readouterr().err == ""


def test_paper_a_keeps_its_split_despite_copies(tmp_path, capsys):
    cases = find_cases(write_dataset_with_copies(tmp_path))
    assert split_cases(cases, build_recipe("paper-a")) == split_by_slice([case.name for case in cases])
    assert "paper-a keeps the paper's split" in capsys.readouterr().err


def test_check_reports_copies(tmp_path):
    notes = "\n".join(btseg.check(write_dataset_with_copies(tmp_path)).notes)
    assert "10 cases are exact or near copies" in notes
    assert "different patient IDs (for example, P1 and Q1)" in notes


def test_copy_in_another_directory_is_in_one_set(tmp_path):
    first = write_dataset(tmp_path / "first", range(15))
    second = write_dataset(tmp_path / "second", range(10), patient_format="Q{}")
    cases = find_cases([first, second])
    split_by_case = split_cases(cases, build_recipe())
    assert max(count_splits_per_group(cases, split_by_case, lambda case: case.patient[1:])) == 1


def test_copied_volume_is_detected(tmp_path):
    write_phantom_volumes(tmp_path, patient_count=4)
    for path in list(tmp_path.glob("HGG/Phantom_000/*")):
        shutil.copy(path, tmp_path / path.name.replace("Phantom_000", "Repeat_000"))
    (group,) = find_duplicate_groups(find_cases(tmp_path))
    assert [case.name for case in group] == ["Phantom_000", "Repeat_000"]


def test_distinct_blank_and_unreadable_images_are_not_copies(tmp_path):
    write_phantom_slices(tmp_path, patient_count=30, size=64)
    for number in (1, 2):
        Image.new("L", (64, 64)).save(tmp_path / f"images/{number}.png")
    for number in (3, 4):
        (tmp_path / f"images/{number}.png").write_bytes(b"")
    assert find_duplicate_groups(find_cases(tmp_path)) == []


# Computed with btseg 0.2, whose split the shipped model's scores depend on.
FIGSHARE_SPLIT_DIGEST = "04d299faabb4c228"


@pytest.mark.slow
def test_real_data_sets_combine_without_changing_the_figshare_split(real_data_directory):
    cases = find_cases([real_data_directory / "figshare", real_data_directory / "tumor-free"])
    split_by_case = split_cases(cases, build_recipe(fold=1, folds=40))
    figshare_split = sorted(select_dataset(split_by_case, "figshare").items())
    assert hashlib.sha256(repr(figshare_split).encode()).hexdigest()[:16] == FIGSHARE_SPLIT_DIGEST
    assert set(select_dataset(split_by_case, "tumor-free").values()) == ALL_SPLITS
    for group in find_duplicate_groups(cases):
        assert len({get_patient_key(case.patient) for case in group}) == 1
        assert {get_dataset_name(case) for case in group} == {"tumor-free"}
