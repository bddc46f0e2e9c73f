import pytest

from stainops.archive.cohort.naming_rules import check_cohort, facts_from_paths, patient_in_path
from stainops.errors import SetupError
from stainops.notices import collect_notices
from stainops.store.records import Description

UUID = "0a1b2c3d-0000-4562-aa14-429631944f22"
TCGA = "TCGA-A7-A13E-01Z-00-DX1.891954FF-316A-4562-AA14-429631944F22.svs"


@pytest.mark.parametrize(
    ("rule", "slide_id", "centre", "patient"),
    [
        ("folder", "Leeds/2024/a.svs", "Leeds", None),
        ("auto", "Leeds/2024/a.svs", "Leeds", None),
        ("auto", f"{UUID}/{TCGA}", "A7", "TCGA-A7-A13E"),
        ("auto", f"brca/{TCGA}", "A7", "TCGA-A7-A13E"),
        ("auto", "TCGA-A7-A13E-01Z.svs", "A7", "TCGA-A7-A13E"),
        ("auto", "rescans/TCGA-A7-A13E-01Z.svs", "rescans", "TCGA-A7-A13E"),
        ("auto", f"{UUID}/C3L-00004-21.svs", "unknown", None),
        ("auto", "training/center_3/patient_060/patient_060_node_0.tif", "center_3", "patient_060"),
        ("auto", "images/patient_019_node_4.tif", "centre_0", "patient_019"),
        ("auto", "testing/patients/patient_180_node_0.tif", "centre_4", "patient_180"),
        ("folder", "a.svs", "unknown", None),
        ("folder", f"brca/{TCGA}", "brca", "TCGA-A7-A13E"),
        ("folder", "centre_2/patient_041_node_0.tif", "centre_2", "patient_041"),
        ("folder", "a/outpatient_041_node_0.tif", "a", None),
        ("tcga", f"TCGA-ZZ-0000/{TCGA.lower()}", "A7", "TCGA-A7-A13E"),
        ("tcga", "TCGA-05-4244/level-0.dcm", "05", "TCGA-05-4244"),
        ("tcga", "TCGA-BRCA/a.svs", "unknown", None),
        (r"(?P<centre>[A-Z]+)_(?P<patient>\d+)", "2024/LDS_007_1.svs", "LDS", "007"),
        (r"(?P<center>[A-Z]+)_(?P<patient>\d+)?", "LDS_x.svs", "LDS", None),
        (r"^(?P<centre>\d+)/", TCGA, "unknown", "TCGA-A7-A13E"),
    ],
)
def test_names_give_centres_and_patients(rule, slide_id, centre, patient):
    assert facts_from_paths([slide_id], rule) == {slide_id: {"centre": centre, "patient": patient}}


@pytest.mark.parametrize(
    ("rule", "message"), [("folders", "no group named centre"), ("(?P<centre>", "not a valid")]
)
def test_a_bad_rule_is_refused_even_without_slides(rule, message):
    with pytest.raises(SetupError, match=message):
        facts_from_paths([], rule)


def test_patient_from_a_pattern():
    assert patient_in_path(r"p(?P<patient>\d+)", "a/p007_1.svs") == "007"
    assert patient_in_path(r"p(?P<patient>\d+)", "a/x.svs") is None
    with pytest.raises(SetupError, match="no group named patient"):
        patient_in_path(r"p(\d+)", "a/p007_1.svs")


def cohort(*slides):
    return [Description(centre=centre, patient=patient, label=label) for centre, patient, label in slides]


def test_values_that_look_alike_are_reported():
    notices = cohort_notices(
        cohort(
            ("York", "005", "tumour"), ("york", "5", "Tumour"), ("York", "5.0", "0"), ("York", "50", "1.0")
        )
    )
    assert [notice.partition(" count")[0] for notice in notices] == [
        "'York' and 'york'",
        "'005' and '5'",
        "'005' and '5.0'",
        "'tumour' and 'Tumour'",
    ]


def test_a_centre_for_each_slide_is_called_out():
    assert not cohort_notices(cohort(*[(f"c{n // 2}", None, None) for n in range(25)]))
    [notice] = cohort_notices(cohort(*[(f"c{min(n, 22)}", None, None) for n in range(25)]))
    assert "22 of 25 slides are each alone" in notice


def cohort_notices(slides):
    with collect_notices() as notices:
        check_cohort(slides)
    return notices
