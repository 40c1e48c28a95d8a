"""The docs' snippets run, and the figures are the recorded ones."""

import re

import pytest

from benchmarks.report import pages as report
from tests.support import ROOT, SMOLLM2

PAGES = [ROOT / "README.md", ROOT / "benchmarks/README.md", *sorted(ROOT.glob("docs/*.md"))]
SNIPPETS = [
    pytest.param(code, id=f"{page.name}-{index}", marks=[pytest.mark.hub] * (SMOLLM2 in code))
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))
]


@pytest.mark.parametrize("code", SNIPPETS)
@pytest.mark.slow
def test_a_snippet_prints_what_its_comments_say(code, request, capsys):
    if SMOLLM2 in code:
        request.getfixturevalue("smollm2")
    exec(code, {})
    promised = re.findall(r"^print\(.*\)  # (.*)$", code, re.M)
    assert promised
    assert capsys.readouterr().out.splitlines() == promised


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8"))
    for file, anchor in (link for link in links if "://" not in link[0]):
        target = page.parent / (file or page.name)
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_performance_pages_are_made_from_the_results():
    for path, template in report.TEMPLATES.items():
        assert path.read_text("utf-8") == report.page(template)
