import pandas as pd

from oddmill.dataset.rows import parse_typed_rows
from oddmill.dataset.snapshot import BatchCheck
from oddmill.inference.schema import Schema
from oddmill.io.table import Table
from oddmill.validation.contract import infer_contract
from oddmill.validation.data_docs import write_index_page
from oddmill.validation.expectations import validate_rows


def test_a_batch_page_escapes_user_data_and_loads_no_resources(tmp_path):
    schema = Schema(features={"<i>x</i>": "number"})
    frame = pd.DataFrame({"<i>x</i>": ["<img src=x onerror=alert(1)>", *map(str, range(9))]})
    rows = parse_typed_rows(Table("batch.csv", frame), schema)
    path = tmp_path / "page.html"
    validate_rows(rows, schema, infer_contract(rows, schema), 0.05, path, "<b>batch</b>")
    page = path.read_text()
    assert "&lt;img src=x" in page
    assert "<table" in page
    assert "default-src 'none'" in page
    for markup in ("<img src=x", "<i>x</i>", "<b>batch", "<script", 'src="http', "<link"):
        assert markup not in page


def test_the_index_escapes_user_data_and_links_only_to_existing_pages(tmp_path):
    (tmp_path / "first.html").touch()
    checks = [
        BatchCheck(id="first", origin="<b>a.csv", rows=1_200, status="admitted"),
        BatchCheck(id="second", origin="b.csv", rows=0, status="invalid", reasons=["<i>", "x"]),
    ]
    write_index_page(tmp_path, checks)
    page = (tmp_path / "index.html").read_text()
    assert "&lt;b&gt;a.csv" in page
    assert "&lt;i&gt;<br>x" in page
    assert 'href="first.html"' in page
    assert "second.html" not in page
    assert page.index("second") < page.index("1,200")
