import csv

import pandas as pd

from oddmill.io.writers import write_table


def test_csv_output_escapes_spreadsheet_formulas(tmp_path):
    cells = ["=1+1", "@SUM(A1)", "-2+3", "-12", "007", 'a,"b"\nc']
    write_table(pd.DataFrame({"=id": cells, "score": -1.5}), tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=id", "score"]
    assert [row[0] for row in rows] == ["'=1+1", "'@SUM(A1)", "'-2+3", *cells[3:]]
    assert {row[1] for row in rows} == {"-1.5"}
