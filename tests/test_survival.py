"""Survival tables, mask features, cross-validation and `btseg survival`."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, read_voxels
from hypothesis import assume, given
from hypothesis import strategies as st
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.metrics import concordance_index_censored
from sksurv.util import Surv

import btseg
from btseg.cli import main
from btseg.core.case import Case
from btseg.core.schema import BRATS_SCHEMA, Label, build_schema
from btseg.data.phantoms import write_phantom_volumes
from btseg.prognosis import validation
from btseg.prognosis.analysis import analyze_survival
from btseg.prognosis.cox import RIDGE_PENALTY, fit_survival_model, load_survival_model
from btseg.prognosis.features import compute_mask_features, compute_sphericity
from btseg.prognosis.table import MAX_ROW_COUNT, SurvivalRecord, match_cases, read_survival_table
from btseg.prognosis.validation import classify_survival, count_pairs, estimate_concordance, find_known_classes
from btseg.utils.files import read_csv, read_json, write_csv

PATIENT_COUNT = 41
EXPECTED_RECORDS = [SurvivalRecord("P1", 60.5, 289, True, "gtr"), SurvivalRecord("P2", 45, 361, False, None)]
EQUIVALENT_TABLES = {
    "plain": b"patient,age,days,event,resection\nP1,60.5,289,1,GTR\nP2,45,361,0,\n",
    "brats2018": b"BraTS18ID,Age,Survival,ResectionStatus\nP2,45,ALIVE (361 days later),NA\nP1,60.5,289,GTR\n",
    "brats2020": b"Brats20ID,Age,Survival_days,Extent_of_Resection\nP1,60.5,289,GTR\nP2,45,ALIVE (361 days later),NA",
    "censored": b"id,age,days,censored,resection,notes\nP1,60.5,289,no,gtr,x\nP2,45,361,yes,biopsy\n",
    "spreadsheet": "\ufeffCohort;;\r\nPatient ID;Age (years);OS (days);Vital status;EOR\r\n"
    " P1 ;60,5;289;Dead;Gross total\r\nP2;45;361,0;Alive;#N/A\r\n;;;;\r\n".encode(),
    "utf16": "case\tage\ttime\tdead\tresection\nP1\t60.5\t289\tTRUE\tGTR\nP2\t45\t361\tFALSE\t\n".encode("utf-16"),
}


@pytest.fixture(scope="module", autouse=True)
def fewer_repeats():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(validation, "REPEAT_COUNT", 2)
        yield


@pytest.mark.parametrize("content", EQUIVALENT_TABLES.values(), ids=EQUIVALENT_TABLES)
def test_table_variants_give_the_same_records(tmp_path, content):
    (tmp_path / "table.csv").write_bytes(content)
    assert read_survival_table(tmp_path / "table.csv") == EXPECTED_RECORDS


@pytest.mark.parametrize(
    ("content", "expected_text"),
    [
        (b"", "is empty"),
        (b"PK\x03\x04\xff\xfe", "UTF-8"),
        (b"patient,age,survival_months\nP1,60,12", "no column for days"),
        (b"patient,age,days,event,censored\nP1,60,100,1,0", "event and censored have one role"),
        (b"patient,age,days,cnsr\nP1,60,100,1", "cnsr may describe censoring"),
        (b"patient,age,days,status\nP1,60,100,2", "line 2: event is '2'"),
        (b"patient,age,days,event\nP1,60,100,", "line 2: event is ''"),
        (b"patient,age,days,event\nP1,60,ALIVE (5 days later),1", "also records a death"),
        (b"patient,age,days\nP1,60,-5", "days is '-5'"),
        (b"patient,age,days\nP1,21900,5", "age is '21900'"),
        (b'patient,age,days\nP1,60,"1,024"', "thousands separator"),
        (b"patient,age,days\nP1,60,5,100", "has 4 cells, expected 3"),
        (b"patient,age,days\n,60,5", "ID is empty"),
        (b"patient,age,days,resection\nP1,60,5,1", "resection is '1'"),
        (b"patient,age,days\nP1,60,5\np01,61,6", "two rows for p01"),
        pytest.param(b"id,age,days\n" + b"P,1,1\n" * (MAX_ROW_COUNT + 1), "expected at most", id="too-many-rows"),
    ],
)
def test_invalid_table_is_refused(tmp_path, content, expected_text):
    (tmp_path / "table.csv").write_bytes(content)
    with pytest.raises(btseg.BtsegError, match=f"table.csv.*{expected_text}"):
        read_survival_table(tmp_path / "table.csv")


def test_each_patient_contributes_one_scan():
    cases = [Case(name, "volume", patient=name[0]) for name in ("A-first", "A-second", "B-first")]

    def match_ids(*patients):
        return match_cases([SurvivalRecord(patient, 60, 100) for patient in patients], cases)

    assert match_ids("a-second", "B", "C") == {"a-second": cases[1], "B": cases[2]}
    with pytest.raises(btseg.BtsegError, match="matches the cases A-first and A-second"):
        match_ids("A")
    with pytest.raises(btseg.BtsegError, match="are one patient"):
        match_ids("A-first", "A-second")


def test_mask_features_follow_the_schema_and_the_spacing():
    labels = np.zeros((10, 10, 10), np.uint8)
    labels[:5] = 1
    labels[0] = 3
    features = compute_mask_features(labels, (2, 1, 1), BRATS_SCHEMA)
    assert [features[f"volume_ml_{name}"] for name in ("wt", "tc", "et")] == pytest.approx([1, 0.2, 0.2])
    schema = build_schema(["ct"], [Label("background", 0), Label("liver", 1)])
    assert compute_mask_features(np.zeros_like(labels), (1, 1, 1), schema) == {"volume_ml": 0, "sphericity": 0}


def test_sphericity_matches_geometry():
    offsets_mm = (np.indices((21, 61, 61)).T - (10, 30, 30)) * (3, 1, 1)
    ball = np.linalg.norm(offsets_mm, axis=-1).T < 27
    assert compute_sphericity(ball, (3, 1, 1)) == pytest.approx(1, abs=0.03)
    assert compute_sphericity(np.ones((60, 60, 60), bool), (1, 1, 1)) == pytest.approx(np.cbrt(np.pi / 6), abs=0.03)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 5), st.booleans()), min_size=2, max_size=20))
def test_concordance_matches_scikit_survival(patients):
    risks, days, has_event = map(np.array, zip(*patients))
    counts = count_pairs(risks, days, has_event)
    assume(counts.comparable.any())
    expected_index, *_ = concordance_index_censored(has_event, days, risks)
    assert estimate_concordance(counts)["mean"] == pytest.approx(expected_index)


def test_concordance_interval_covers_one_half_for_random_risks():
    rng = np.random.default_rng(0)
    intervals = [estimate_concordance(count_pairs(*rng.random((2, 60)), rng.random(60) < 0.8)) for _ in range(400)]
    coverage = np.mean([interval["low"] < 0.5 < interval["high"] for interval in intervals])
    assert coverage == pytest.approx(0.95, abs=0.03)


def test_censored_patient_has_a_class_only_after_15_months():
    days = np.array([304, 305, 456, 457])
    assert classify_survival(days).tolist() == [0, 1, 1, 2]
    assert find_known_classes(days, np.zeros(4, bool)).tolist() == [False, False, False, True]


def test_stored_model_predicts_as_scikit_survival_does():
    rng = np.random.default_rng(0)
    ages = rng.uniform(30, 80, 50)
    days = rng.exponential(np.exp(9 - ages / 20))
    has_event = rng.random(50) < 0.8
    rows = [{"age": age, "constant": 0.1} for age in ages]
    model = fit_survival_model(rows, ["age", "constant"], days, has_event)
    matrix = ((ages - ages.mean()) / ages.std())[:, None]
    estimator = CoxPHSurvivalAnalysis(alpha=RIDGE_PENALTY).fit(matrix, Surv.from_arrays(has_event, days))
    curves = estimator.predict_survival_function(matrix)
    expected_days = [min(curve.x[curve.y <= 0.5], default=np.inf) for curve in curves]
    times = [days[0], 300]
    assert model.predict_survival(rows, times) == pytest.approx(np.array([curve(times) for curve in curves]))
    assert np.all(model.predict_survival(rows, [0]) == 1)
    assert model.predict_risk(rows) == pytest.approx(estimator.predict(matrix))
    assert model.predict_median_days(rows).tolist() == expected_days
    with pytest.raises(btseg.BtsegError, match="row 1: age is None"):
        model.predict_risk([{"constant": 0.1}])


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return write_phantom_volumes(tmp_path_factory.mktemp("survival-data"), PATIENT_COUNT, size=24)


@pytest.fixture(scope="module")
def table_path(data_directory, tmp_path_factory):
    """A table in which larger tumours shorten survival and age has no effect. The last case has no outcome."""
    rng = np.random.default_rng(0)
    mask_paths = sorted(data_directory.rglob("*_seg.nii.gz"), key=lambda path: path.name)
    voxel_counts = [np.count_nonzero(read_voxels(path)) for path in mask_paths]
    rows = []
    for path, voxel_count in zip(mask_paths, voxel_counts):
        days = round(400 * (np.median(voxel_counts) / voxel_count) ** 3 * rng.lognormal(0, 0.2))
        resection = rng.choice(["GTR", "STR"])
        outcome = {"days": min(days, 900), "event": int(days < 900), "resection": resection}
        rows.append({"patient": path.parent.name, "age": rng.integers(30, 80), **outcome})
    rows[-1] |= {"days": None, "event": None}
    rows.append({"patient": "=no-scan", "age": 50, "days": 200, "event": 1})
    rows.append({"patient": "no-age", "days": 200, "event": 1})
    path = tmp_path_factory.mktemp("survival-table") / "table.csv"
    pd.DataFrame(rows).to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def output_directory(data_directory, table_path, tmp_path_factory):
    directory = tmp_path_factory.mktemp("survival")
    assert main(["survival", str(data_directory), "--table", str(table_path), "--out", str(directory)]) == 0
    return directory


def test_planted_effect_is_found(output_directory):
    metrics = read_json(output_directory / "metrics.json")
    assert metrics["c_index"] > 0.75
    assert metrics["c_index_gain"]["low"] > 0
    assert metrics["accuracy"] > metrics["majority_accuracy"]
    assert metrics["models"]["age_only"]["c_index"] < 0.62
    patient_counts = {name: summary["patients"] for name, summary in metrics["models"].items()}
    assert patient_counts == {"age_only_all_rows": 41, "age_only": 40, "age_and_resection": 40, "with_masks": 40}
    assert metrics["rows_without_age"] == 1


def read_analysis_inputs(table_path, output_directory):
    """Return the records that have an outcome and a scan, and their mask features."""
    rows = [row for row in read_csv(output_directory / "features.csv") if row["sphericity"] and row["days"]]
    names = ("volume_ml_wt", "volume_ml_tc", "volume_ml_et", "sphericity")
    features = {row["patient"]: {name: float(row[name]) for name in names} for row in rows}
    return [record for record in read_survival_table(table_path) if record.patient in features], features


def test_shuffled_days_give_a_concordance_of_one_half(table_path, output_directory):
    records, features = read_analysis_inputs(table_path, output_directory)
    indices = []
    for seed in range(5):
        donors = np.random.default_rng(seed).permutation(records)
        shuffled = [
            replace(record, days=donor.days, has_event=donor.has_event, resection=None)
            for record, donor in zip(records, donors)
        ]
        indices.append(analyze_survival(shuffled, features).metrics["c_index"])
    assert np.mean(indices) == pytest.approx(0.5, abs=0.08)


def test_too_few_scans_leave_age_alone(table_path, output_directory):
    records, features = read_analysis_inputs(table_path, output_directory)
    analysis = analyze_survival(records, dict(list(features.items())[:9]))
    assert analysis.model.feature_names == ["age"]
    assert "The model is age alone: 9 patients" in analysis.metrics["conclusion"]
    with pytest.raises(btseg.BtsegError, match="with 0 deaths"):
        analyze_survival([replace(record, has_event=False) for record in records], features)
    with pytest.raises(btseg.BtsegError, match="died before another"):
        analyze_survival([replace(record, days=100, has_event=True) for record in records], features)


def test_saved_coefficients_reproduce_the_prediction_for_a_new_case(output_directory):
    (prediction,) = read_csv(output_directory / "predictions.csv")
    rows = [row for row in read_csv(output_directory / "features.csv") if row["patient"] == prediction["patient"]]
    model = load_survival_model(output_directory)
    assert prediction["patient"] == f"Phantom_{PATIENT_COUNT - 1:03}"
    assert model.predict_risk(rows)[0] == pytest.approx(float(prediction["risk"]), abs=1e-3)
    assert model.predict_median_days(rows)[0] == float(prediction["median_days"] or "inf")


def test_report_shows_age_alone_and_can_be_rewritten(output_directory):
    page = (output_directory / "report.html").read_text()
    assert "Age alone, same patients" in page
    assert "data:image/png" in page
    assert "'=no-scan" in (output_directory / "features.csv").read_text()
    assert btseg.report(output_directory).read_text() == page


def test_invalid_input_writes_nothing(data_directory, table_path, slice_directory, tmp_path):
    write_csv(tmp_path / "other.csv", [{"patient": "unrelated", "age": 60, "days": 100}])
    with pytest.raises(btseg.BtsegError, match="expected IDs such as Phantom_000"):
        btseg.survival(data_directory, tmp_path / "other.csv", tmp_path / "out")
    with pytest.raises(btseg.BtsegError, match="has no volumes"):
        btseg.survival(slice_directory, table_path, tmp_path / "out")
    with pytest.raises(btseg.BtsegError, match="missing.csv"):
        btseg.survival(data_directory, tmp_path / "missing.csv", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_model_replaces_missing_masks(data_directory, table_path, tmp_path):
    shutil.copytree(data_directory / "HGG/Phantom_000", tmp_path / "data", ignore=shutil.ignore_patterns("*_seg.*"))
    with pytest.raises(btseg.BtsegError, match="has no mask"):
        btseg.survival(tmp_path / "data", table_path, tmp_path / "out")
    metrics = btseg.survival(tmp_path / "data", table_path, tmp_path / "out", model="shipped")
    btseg.predict(tmp_path / "data", tmp_path / "predictions")
    (row,) = [row for row in read_csv(tmp_path / "out/features.csv") if row["sphericity"]]
    (mask_path,) = (tmp_path / "predictions").glob("*.nii.gz")
    assert metrics["masks"] == "predicted"
    assert float(row["volume_ml_wt"]) == np.count_nonzero(read_voxels(mask_path))  # a voxel is 1 ml


def test_recorded_age_model_matches_the_real_table(real_data_directory, monkeypatch):
    recorded = json.loads((ROOT / "results/survival/metrics.json").read_bytes())
    monkeypatch.setattr(validation, "REPEAT_COUNT", recorded["cross_validation"]["repeats"])
    records = read_survival_table(real_data_directory / "brats2018-original/survival_data.csv")
    summary = analyze_survival(records, {}).metrics["models"]["age_only_all_rows"]
    assert summary["patients"] == 163
    assert summary["c_index"] == pytest.approx(recorded["models"]["age_only_all_rows"]["c_index"])
