import bz2
import gzip
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

from oddmill.dataset.rows import DIGEST, PARSE_ERROR, parse_typed_rows
from oddmill.dataset.source import Source
from oddmill.dataset.staging import compute_row_digests
from oddmill.errors import DataError
from oddmill.inference.schema import Schema
from oddmill.io.parse_options import ParseOptions
from oddmill.io.readers import read_table_file
from support import raises_code

SCHEMA = Schema(
    features={
        "when": "timestamp",
        "site": "category",
        "amount": "number",
        "count": "number",
        "ok": "boolean",
    },
    id="id",
    spelling=ParseOptions(encoding="cp1252"),
)
CLEAN_CSV = (
    "id,when,site,amount,count,ok\n"
    "007,2024-03-15,Zürich,1234.5,3,true\n"
    "008,2024-03-16,Bern,-2.25,,false\n"
    "009,2024-11-02,Köln,0.5,12000,true\n"
)
HEADER, BODY = CLEAN_CSV.split("\n", 1)
EUROPEAN_CSV = (
    "id;when;site;amount;count;ok\n007;15.03.2024;Zürich;1.234,5;3;TRUE\n"
    "008;16.03.2024;Bern;-2,25;n/a;FALSE\n009;02.11.2024;Köln;0,5;12.000;TRUE\n"
)
CONTENT_BY_VARIANT = {
    "byte-order mark": CLEAN_CSV.encode("utf-8-sig"),
    "Windows encoding": CLEAN_CSV.encode("cp1252"),
    "UTF-16 with tabs": CLEAN_CSV.replace(",", "\t").encode("utf-16"),
    "Windows line ends": CLEAN_CSV.replace("\n", "\r\n").encode(),
    "old Mac line ends": CLEAN_CSV.replace("\n", "\r").encode(),
    "European": EUROPEAN_CSV.encode(),
    "declared separator": f"sep=;\n{EUROPEAN_CSV}".encode(),
    "title": f"Sales by site\n\n{CLEAN_CSV}".encode(),
    "padded title": f"Sales by site,,,,,\nExported,2024-12-01,,,,\n,,,,,\n{CLEAN_CSV}".encode(),
    "empty rows": f"{HEADER}\n\n{BODY}   \n,,,,,\n\n".encode(),
    "empty column": CLEAN_CSV.replace("\n", ",\n").encode(),
    "separator after each row": f"{HEADER}\n{BODY.replace(chr(10), ',' + chr(10))}".encode(),
    "header in capitals": f"{HEADER.upper().replace(',', ' ,')}\n{BODY}".encode(),
    "spaces after commas": CLEAN_CSV.replace(",", ", ").encode(),
    "totals row": f"{CLEAN_CSV}Total,,,1232.75,12003,\n".encode(),
    "thousands commas": CLEAN_CSV.replace("1234.5", '"1,234.5"')
    .replace("12000", '"12,000"')
    .encode(),
    "brackets": CLEAN_CSV.replace("-2.25", "(2.25)").encode(),
    "month first": (
        CLEAN_CSV.replace("2024-03-15", "3/15/2024")
        .replace("2024-03-16", "3/16/2024")
        .replace("2024-11-02", "11/2/2024")
        .encode()
    ),
    "separate accents": CLEAN_CSV.replace("ü", "u\u0308").encode(),
}


def read_typed_rows(path, schema=SCHEMA, expected=()):
    rows = parse_typed_rows(read_table_file(path, path.name, schema.spelling, expected), schema)
    return rows.assign(**{DIGEST: compute_row_digests(rows, schema)})


def write_file(tmp_path, content, name="table.csv"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / name


@pytest.fixture
def clean_rows(tmp_path):
    return read_typed_rows(write_file(tmp_path, CLEAN_CSV, "clean.csv"))


def test_values_are_parsed_by_column_type(clean_rows):
    assert clean_rows["id"].tolist() == ["007", "008", "009"]
    assert clean_rows["site"].tolist() == ["Zürich", "Bern", "Köln"]
    np.testing.assert_array_equal(
        clean_rows[["amount", "count"]], [[1234.5, 3], [-2.25, np.nan], [0.5, 12000]]
    )
    assert clean_rows["when"].iloc[2] == pd.Timestamp("2024-11-02")
    assert clean_rows["ok"].tolist() == [True, False, True]
    assert clean_rows[PARSE_ERROR].isna().all()


@pytest.mark.parametrize("expected", [(), SCHEMA.columns], ids=["at init", "later"])
@pytest.mark.parametrize("variant", CONTENT_BY_VARIANT)
def test_csv_variants_give_same_rows(tmp_path, clean_rows, variant, expected):
    assert (
        read_typed_rows(write_file(tmp_path, CONTENT_BY_VARIANT[variant]), expected=expected)[
            DIGEST
        ].tolist()
        == clean_rows[DIGEST].tolist()
    )


@pytest.mark.parametrize(
    "name",
    ["t.parquet", "t.jsonl", "t.json", "t.xlsx", "t.TSV", "t.csv.gz", "t.csv.bz2", "t.csv.zip"],
)
def test_all_formats_give_same_rows(tmp_path, clean_rows, name):
    frame = clean_rows[list(SCHEMA.columns)].astype({"count": "Int64"}).iloc[:, ::-1]
    path = tmp_path / name
    text = frame.to_csv(index=False).encode()
    match path.suffix:
        case ".parquet":
            frame.to_parquet(path)
        case ".jsonl" | ".json":
            frame.to_json(path, orient="records", lines=name == "t.jsonl", date_format="iso")
        case ".xlsx":
            frame.to_excel(path, index=False, startrow=2, startcol=1)
        case ".TSV":
            frame.to_csv(path, sep="\t", index=False)
        case ".zip":
            with zipfile.ZipFile(path, "w") as archive:
                archive.writestr("t.csv", text)
        case suffix:
            path.write_bytes({".gz": gzip, ".bz2": bz2}[suffix].compress(text))
    assert read_typed_rows(path)[DIGEST].tolist() == clean_rows[DIGEST].tolist()


def test_invalid_rows_keep_position_and_record_error(tmp_path):
    invalid_lines = [
        "010,2024-01-01,Bern\n",
        "011,2024-01-01,Bern,ca. 5,1,true\n",
        "012,2024-01-01,Bern,inf,1,true\n",
    ]
    rows = read_typed_rows(write_file(tmp_path, CLEAN_CSV + "".join(invalid_lines)))
    assert rows[PARSE_ERROR].notna().tolist() == [False] * 3 + [True] * 3
    assert all(value in rows[PARSE_ERROR][3] for value in (" 3 ", " 6 ", "010,2024-01-01,Bern"))
    assert rows[PARSE_ERROR][4].startswith("amount: 'ca. 5'")


@pytest.mark.parametrize(
    ("name", "content", "code", "value"),
    [
        ("t.csv", b"", "empty_source", "t.csv"),
        ("t.csv", b"1.5,2.5\n3.5,4.5\n5.5,6.5\n", "missing_header", "1.5"),
        ("t.csv", b'a,b\n1,"x\n2,y\n3,z\n', "unclosed_quote", '1,"x'),
        ("t.csv", b"amount,amount\n1,2\n", "duplicate_column", "'amount'"),
        ("t.csv", b'amount,b\n"1,234",x\n"5,678",y\n', "ambiguous_decimal_mark", "'1,234'"),
        ("t.csv", b"when,b\n01/02/2024,x\n03/04/2024,y\n", "ambiguous_date_order", "01/02/2024"),
        (
            "t.csv.gz",
            gzip.compress(CLEAN_CSV.encode(), mtime=0)[:-12],
            "unreadable_file",
            "t.csv.gz",
        ),
        ("t.parquet", CLEAN_CSV.encode(), "unreadable_file", "t.parquet"),
        ("t.xlsx", CLEAN_CSV.encode(), "unreadable_file", "t.xlsx"),
        ("t.jsonl", CLEAN_CSV.encode(), "invalid_json", "t.jsonl"),
        ("t.json", b"[" * 100_000, "invalid_json", "t.json"),
        ("t.doc", CLEAN_CSV.encode(), "unsupported_format", "t.doc"),
    ],
    ids=lambda parameter: "content" if isinstance(parameter, bytes) else None,
)
def test_invalid_or_ambiguous_file_raises_with_code(tmp_path, name, content, code, value):
    with raises_code(code, value, error_class=DataError):
        read_typed_rows(write_file(tmp_path, content, name))


def test_legacy_encoding_is_not_guessed(tmp_path):
    with raises_code("invalid_encoding", "--encoding cp1252", error_class=DataError):
        read_table_file(write_file(tmp_path, CLEAN_CSV.encode("cp1252")), "t.csv", ParseOptions())


def test_parse_options_resolve_ambiguous_formats(tmp_path):
    path = write_file(
        tmp_path,
        'when,amount,site\n01/02/2024,"1,234",Боту\n03/04/2024,-200,Гупада\n'.encode("cp1251"),
    )
    options = ParseOptions(decimal="comma", dates="day-first", encoding="cp1251", missing=("-200",))
    rows = read_typed_rows(path, SCHEMA.model_copy(update={"spelling": options}))
    assert rows.loc[0, ["when", "amount", "site"]].tolist() == [
        pd.Timestamp("2024-02-01"),
        1.234,
        "Боту",
    ]
    assert np.isnan(rows["amount"][1])


def test_workbook_with_two_tables_requires_sheet(tmp_path):
    workbook = openpyxl.Workbook()
    for index, sheet in enumerate([workbook.active, workbook.create_sheet("May")]):
        sheet.append(["amount", "count"])
        sheet.append([index, 2])
    workbook.save(tmp_path / "t.xlsx")
    with raises_code("ambiguous_sheet", "'Sheet', 'May'", error_class=DataError):
        read_typed_rows(tmp_path / "t.xlsx")
    schema = SCHEMA.model_copy(update={"spelling": ParseOptions(sheet="May")})
    assert read_typed_rows(tmp_path / "t.xlsx", schema)["amount"][0] == 1


def test_directory_source_skips_readme_lock_hidden_and_excluded_files(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "2024").mkdir()
    for name in ("a.csv", "2024/b.csv", "README.txt", "~$a.xlsx", ".hidden.csv", "out/c.csv"):
        write_file(tmp_path, CLEAN_CSV, name)
    source = Source(".", tmp_path, ParseOptions(), excluded_paths=[tmp_path / "out"])
    assert source.table_names == ["2024/b.csv", "a.csv"]
