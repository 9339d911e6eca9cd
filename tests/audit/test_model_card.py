from oddmill.audit.lineage import get_version_lineage
from oddmill.audit.model_card import render_model_card


def test_the_model_card_has_the_lineage_and_escapes_it(one_version_template):
    versions = one_version_template.versions
    lineage = get_version_lineage(versions, 1)
    lineage["settings"]["columns"]["<b>column"] = "number"
    lineage["validation"][0]["reasons"] = ["<b>reason"]
    lineage["data"]["source"] = "<b>source"
    page = render_model_card(versions.get_version(1), lineage).decode()
    assert "<b>" not in page
    assert all(f"&lt;b&gt;{name}" in page for name in ("column", "reason", "source"))
    assert lineage["model"]["sha256"] in page
    assert lineage["data"]["partitions"][0]["sha256"] in page
