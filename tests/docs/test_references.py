"""The reference is up to date, and every link in the manual resolves."""

import re
import runpy

from support import REPOSITORY_ROOT

DOCS = REPOSITORY_ROOT / "docs"
PAGES = [REPOSITORY_ROOT / "README.md", *sorted(DOCS.glob("*.md"))]


def read_prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def list_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", read_prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_reference_is_what_the_code_generates():
    format_reference = runpy.run_path(str(DOCS / "generate_reference.py"))["format_reference"]
    assert (DOCS / "reference.md").read_text() == format_reference() + "\n", "run `make docs`"


def test_the_environment_variables_are_those_listed():
    def find_variables(*files):
        return {name for file in files for name in re.findall(r"ODDMILL_\w+\b", file.read_text())}

    code = find_variables(
        *REPOSITORY_ROOT.glob("src/**/*.py"), *REPOSITORY_ROOT.glob("flows/**/*.py")
    )
    assert find_variables(DOCS / "reference.md") == {
        name for name in code if not name.endswith("_")
    }


def test_every_link_resolves_and_the_readme_links_every_page():
    broken = []
    linked = set()
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", read_prose(page)):
            path, _, anchor = link.partition("#")
            target = (page.parent / path).resolve() if path else page
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken.append(f"{page.name}: {link}")
            if page == PAGES[0]:
                linked.add(target.name)
    assert not broken, "\n".join(broken)
    assert {page.name for page in PAGES[1:]} <= linked
