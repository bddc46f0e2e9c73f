"""Made-up rows of slides.parquet, whose centre and label effects are known."""

import numpy as np

from stainops.stains.vectors import RUIFROK, unit
from stainops.store.tables import SlideRow

USUAL_LAB = np.array([60.0, 28, -16, 14, 7, 5])


def slide_row(slide_id, centre="a", **fields):
    """A slide that is done, unless `fields` say otherwise."""
    fields = {"source": f"/in/{slide_id}", "source_version": "1", "status": "done"} | fields
    if fields["status"] == "done":
        haematoxylin, eosin = RUIFROK.T.tolist()
        usual = {"has_output": True, "usable": not fields.get("held"), "nmi_before": 0.7, "nmi_after": 0.7}
        colours = {"lab_before": USUAL_LAB.tolist(), "lab_after": USUAL_LAB.tolist()}
        fields = usual | colours | {"haematoxylin": haematoxylin, "eosin": eosin} | fields
    return SlideRow(slide_id=slide_id, centre=centre, **fields)


def made_up_rows(slides, centres, *, centre_effect=(6, 0), label_effect=(5, 5), seed=0):
    """Each effect is its size in Lab units before and after, where patients differ by 1."""
    rng = np.random.default_rng(seed)
    casts = rng.normal(size=(centres, 6)) * [1, 0.7, 0.7, 0.2, 0.2, 0.2]
    stains = [unit(np.abs(RUIFROK + rng.normal(0, 0.04, (3, 2)))).T.tolist() for _ in range(centres)]
    rows = []
    for index in range(slides):
        centre, tumour = index % centres, index // centres % 2
        own = USUAL_LAB + rng.normal(size=6)
        before, after = (
            own + cast * casts[centre] - tumour * darkening * np.eye(6)[0]
            for cast, darkening in zip(centre_effect, label_effect, strict=True)
        )
        rows.append(
            slide_row(
                f"site-{centre:03}/slide-{index:05}.svs",
                f"site-{centre:03}",
                patient=f"patient-{index}",
                label="tumour" if tumour else "normal",
                nmi_before=float(before[0] / 90),
                nmi_after=float(after[0] / 90),
                lab_before=before.tolist(),
                lab_after=after.tolist(),
                haematoxylin=stains[centre][0],
                eosin=stains[centre][1],
            )
        )
    return sorted(rows, key=lambda row: row.slide_id)
