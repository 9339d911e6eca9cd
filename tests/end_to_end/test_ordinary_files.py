"""Common export variants of one table get the scores of the clean file, with unaltered ids."""

import io

import pandas as pd
import pytest

import oddmill
from oddmill.inference.router import ScorerRouter
from oddmill.modalities.batch import ScoringOptions
from oddmill.project.context import Project
from oddmill.scoring.tables import score_tables
from support import FAST_TRAINING_CONFIG, make_clip_table

SITE_NAMES = ["O'Hare - east", "Köln Süd"]


def make_table(row_count, seed):
    rows = make_clip_table(row_count, seed).assign(site=SITE_NAMES * (row_count // 2))
    rows["clip"] = rows["clip"].map("{:03}".format)
    rows["motion"] = 100 * rows["motion"] + 0.5
    rows["at"] = pd.date_range("2024-03-01", periods=row_count, freq="37h")
    rows.loc[1, "brightness"] = None
    return rows


TABLE = make_table(12, 1)
CLEAN_CSV = TABLE.to_csv(index=False)


def encode_workbook(frame):
    frame.to_excel(buffer := io.BytesIO(), index=False, startrow=2, startcol=1)
    return buffer.getvalue()


def format_german_csv(frame):
    grouped = frame["motion"].map("{:,.1f}".format).str.translate(str.maketrans(",.", ".,"))
    return frame.assign(motion=grouped).to_csv(
        sep=";", decimal=",", index=False, date_format="%d.%m.%Y %H:%M", na_rep="-200,0"
    )


CONTENT_BY_FILENAME = {
    "german.csv": f"Clips der Nacht\r\n\r\n{format_german_csv(TABLE)};;;;;;\r\n".encode("cp1252"),
    "day-first.tsv": TABLE.rename(columns=lambda name: f" {name.upper().replace('_', ' ')}")
    .to_csv(sep="\t", index=False, date_format="%d/%m/%Y %H:%M", na_rep="n/a")
    .encode("utf-8-sig"),
    "typeset.csv": CLEAN_CSV.replace("'Hare -", "’Hare –").replace("n S", "n\u00a0S").encode(),
    "coded.jsonl": TABLE.fillna({"brightness": -200})
    .to_json(orient="records", lines=True, date_format="iso")
    .encode(),
    "offset.xlsx": encode_workbook(TABLE.astype({"motion": str})),
}


@pytest.fixture(scope="module")
def scorer():
    data = {"missing": ["-200"], "encoding": "cp1252"}
    return oddmill.fit(make_table(200, 0), id="clip", data=data, training=FAST_TRAINING_CONFIG)


@pytest.mark.parametrize("name", CONTENT_BY_FILENAME)
def test_export_variant_scores_like_clean_file(scorer, tmp_path, name):
    (tmp_path / name).write_bytes(CONTENT_BY_FILENAME[name])
    project = Project(tmp_path / "project")
    router = ScorerRouter(scorer, {}, None)
    result = score_tables(project, router, tmp_path / name, ScoringOptions(log=False))
    assert result.errors == []
    assert result.frame["clip"].tolist() == TABLE["clip"].tolist()
    assert result.frame["score"].tolist() == pytest.approx(scorer.score(TABLE)["score"], abs=1e-5)
