"""Public archives and their tables mean what their makers meant."""

import pandas as pd
import pytest

from stainops.tiles.options import TileOptions
from stainops.tiles.targets import Target
from tests.support.scene import Scene
from tests.support.tables import barcode, tell


def outcomes(rows, text):
    target = Target.of(TileOptions(target=text), rows)
    target.explain(rows, [])
    return [(cells.get("value"), cells.get("event")) for cells in map(target.cells, rows)]


def expected(times, events):
    return [
        (t, bool(e)) if t >= 0 and pd.notna(e) else (None, None) for t, e in zip(times, events, strict=True)
    ]


def test_biotab_has_three_headers(csv):
    header = "bcr_patient_barcode\tvital_status\tpatient_id"
    told = tell(
        [barcode("TCGA-AA-0001")],
        csv(header, header, "CDE_ID:1\tCDE_ID:2\tCDE_ID:", "TCGA-AA-0001\tAlive\t0001"),
    )
    assert told.column("vital_status") == ["Alive"]
    assert not any("no slide" in notice for notice in told.notices)


def test_normal_tissue_gets_no_target_of_its_patients_tumour(csv):
    slides = [barcode("TCGA-AA-0001", sample) for sample in ("01Z", "11A", "06A")]
    told = tell(slides, csv("patient,label,centre,months", "TCGA-AA-0001,LUAD,Leeds,9"))
    assert told.column("label") == ["LUAD", None, "LUAD"]
    assert told.column("months") == ["9", None, "9"]
    assert told.column("centre") == ["Leeds"] * 3
    target = Target.of(TileOptions(target="sample_type"), told.rows)
    kinds = [target.cells(row)["slide_label"] for row in told.rows]
    assert kinds == ["primary tumour", "normal tissue", "metastasis"]


def test_camelyon16_keeps_its_official_split(tmp_path):
    scene = Scene(tmp_path)
    training = [f"training/{kind}/{kind}_00{n}.tif" for kind in ("normal", "tumor") for n in range(1, 5)]
    testing = [f"testing/images/test_00{n}.tif" for n in (1, 2)]
    for seed, name in enumerate(training + testing):
        scene.put(name, seed)
    scene.run(table=scene.csv("test_001,Tumor,IDC,Macro", "test_002,Normal,None,None"), outputs="none")
    index = scene.tiles(size=64, focus_samples=0)
    assert set(index.centre) == {"unknown"}
    assert list(index.label[training + testing]) == ["normal"] * 4 + ["tumor"] * 5 + ["normal"]
    assert (set(index.split[training]), set(index.split[testing])) == ({"train", "val"}, {"test"})
    assert scene.tiles(folds=2).fold[testing].isna().all()


@pytest.mark.parametrize(
    ("folders", "splits"),
    [
        ("train val test", ["train", "val", "test"]),
        ("Training Testing", ["train/val", "test"]),
        ("train", [None]),
    ],
)
def test_folders_of_splits_are_not_centres(folders, splits):
    told = tell([f"{folder}/a.svs" for folder in folders.split()])
    assert (told.column("split"), set(told.column("centre"))) == (splits, {"unknown"})


def test_camelyon17s_table_has_rows_of_slides_and_of_patients(csv):
    rows = "patient_000.zip,pN1", "patient_000_node_0.tif,negative", "patient_000_node_1.tif,macro"
    told = tell([f"center_0/patient_000_node_{n}.tif" for n in (0, 1)], csv("patient,stage", *rows))
    assert (told.column("label"), told.column("patient_stage")) == (["negative", "macro"], ["pN1"] * 2)
    assert set(told.column("patient")) == {"patient_000"}


def test_pandas_provider_is_the_centre(csv):
    table = csv("image_id,data_provider,isup_grade,gleason_score", "0005f7aa,karolinska,0,0+0")
    [row] = tell(["train_images/0005f7aa.tiff"], table).rows
    assert (row.centre, row.label, row.columns["gleason_score"]) == ("karolinska", "0", "0+0")


class TestTheRealTables:
    def test_survpath(self, data):
        table = pd.read_csv(file := data / "tables/survpath.csv")
        rows = tell(table.slide_id, file).rows
        for end in ("", "_dss", "_pfi"):
            times, censored = table[f"survival_months{end}"], table[f"censorship{end}"]
            assert outcomes(rows, f"{times.name},{censored.name}") == expected(times, 1 - censored)

    def test_an_older_export_of_gdc(self, data):
        table = pd.read_csv(file := data / "tables/gdc_older.tsv", sep="\t", na_values="--")
        rows, dead = tell(map(barcode, table.submitter_id), file).rows, table.vital_status == "dead"
        times = table.days_to_death.where(dead, table.days_to_last_follow_up)
        assert outcomes(rows, "days_to_death,days_to_last_follow_up,vital_status") == expected(times, dead)

    def test_camelyon17(self, data):
        stages = pd.read_csv(file := data / "tables/camelyon17_stage_labels.csv").set_index("patient").stage
        told = tell(names := [name for name in stages.index if name.endswith(".tif")], file)
        assert told.column("label") == list(stages[names])
        assert told.column("patient_stage") == [stages[f"{name[:11]}.zip"] for name in names]

    @pytest.mark.slow
    def test_tcga_cdr(self, data):
        table = pd.read_excel(file := data / "tables/TCGA-CDR.xlsx", "TCGA-CDR", engine="calamine")
        told = tell(map(barcode, table.bcr_patient_barcode), file, sheets=("TCGA-CDR",))
        assert told.column("type") == list(table.type)
        for event in ("OS", "PFI"):
            assert outcomes(told.rows, f"{event}.time,{event}") == expected(
                table[f"{event}.time"], table[event]
            )
