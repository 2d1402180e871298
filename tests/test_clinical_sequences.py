"""Sequences are recognised from the names that scanners and converters give them, and ties are refused."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from btseg.core.case import MODALITIES, Source
from btseg.data.sequences import Candidate, assign_sequences, parse_overrides, recognize_sequence
from btseg.errors import BtsegError

NAMES = {
    "t1": [
        *(
            "AX T1",
            "Ax T1 pre",
            "anat-T1w",
            "t1n",
            "SAG T1 FLAIR",
            "T1 PRE-GAD",
            "T1 w/o contrast",
            "MPRAGE",
            "sT1W_3D",
        ),
        *("t1_mprage_sag_p2_iso", "postop_T1", "T1 non-contrast", "AxT1", "t1_fl2d_tra", "T1 precontrast", "t1_nativ"),
    ],
    "t1ce": [
        *("AX T1 POST", "t1c", "T1CE", "T1+C", "Ax T1 +C FS", "T1 C+", "T1Gd", "t1_mprage_tra_KM", "3D FSPGR post gad"),
        *("T1 with contrast", "T1wCE", "sub-01_ce-gad_T1w", "AX T1 FLAIR +C", "t1post", "preop T1 post", "AxT1Post"),
    ],
    "t2": ["AX T2 FSE", "t2_tse_tra", "T2W_TSE", "t2w", "Ax T2 PROPELLER", "PD+T2", "AX T2 POST", "sub-01_T2w"],
    "flair": ["FLAIR", "fla", "t2f", "AX T2 FLAIR", "t2_tirm_tra_dark-fluid", "T2FLAIR", "3D_FLAIR +C", "t2_spc_da-fl"],
    None: [
        *(
            "localizer",
            "T1 scout",
            "DWI",
            "ep2d_diff_ADC",
            "AX T2* GRE",
            "t2_swi_tra",
            "T2 star",
            "T1 POST SUB",
            "T1 map",
        ),
        *("patient1", "subject2", "T12", "inflated", "flair_seg", "T1_T2_ratio", ""),
    ],
}


def build_candidates(*names, **fields):
    return [Candidate(Source(Path(name)), (name,), name, **fields) for name in names]


def get_names(assignment):
    return {role: source.path.name for role, source in assignment.items()}


@pytest.mark.parametrize("expected", NAMES)
def test_sequence_is_recognized(expected):
    assert {name: recognize_sequence(name) for name in NAMES[expected]} == dict.fromkeys(NAMES[expected], expected)


@given(st.tuples(*(st.sampled_from(NAMES[key]) for key in NAMES)).flatmap(st.permutations))
def test_assignment_does_not_depend_on_order(names):
    assignment = assign_sequences(build_candidates(*names), {})
    assert list(assignment) == list(MODALITIES)
    for role, source in assignment.items():
        assert str(source.path) in NAMES[role]


def test_contrast_agent_tag_decides_only_where_names_do_not():
    tagged = build_candidates("SAG T1", has_contrast_agent=True)
    assert get_names(assign_sequences(tagged + build_candidates("AX T1"), {})) == {"t1": "AX T1", "t1ce": "SAG T1"}
    assert get_names(assign_sequences(tagged + build_candidates("T1+C"), {})) == {"t1": "SAG T1", "t1ce": "T1+C"}


def test_tie_in_an_unused_sequence_is_accepted():
    candidates = build_candidates("AX T2", "COR T2", "FLAIR")
    assert get_names(assign_sequences(candidates, {}, ("flair",))) == {"flair": "FLAIR"}


def test_single_channel_does_not_take_another_sequence():
    assert get_names(assign_sequences(build_candidates("abdomen"), {}, ("ct",))) == {"ct": "abdomen"}
    with pytest.raises(BtsegError, match="no volume that is recognised as flair"):
        assign_sequences(build_candidates("AX T1"), {}, ("flair",))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"t1": "T1"}, "t1=T1 matches 2 volumes"),
        ({"t1": "SAG"}, "t1=SAG matches 0 volumes"),
        ({"t1": "POST", "t1ce": "POST"}, "matches the volume of another role"),
    ],
)
def test_override_must_match_one_volume(overrides, message):
    with pytest.raises(BtsegError, match=message):
        assign_sequences(build_candidates("AX T1", "AX T1 POST"), overrides)


@pytest.mark.parametrize("sequences", [{"dwi": "3"}, {"t1": ""}, [("t1", "3"), ("t1", "4")], "t1=3"])
def test_invalid_override_is_refused(sequences):
    with pytest.raises(BtsegError, match="expected"):
        parse_overrides(sequences, MODALITIES)
