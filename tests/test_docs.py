"""The manual's `python` blocks run, and what it links to or names exists. `py` blocks are fragments."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
FOR_CONTRIBUTORS = [
    ROOT / "CONTRIBUTING.md",
    ROOT / "docs/architecture.md",
    *ROOT.glob("docs/internals/*.md"),
]

# One process serves all pages, since importing torch takes longer than any example.
RUN_PAGES = """
import contextlib, json, os, sys, traceback

failures = {}
for index, (page, code) in enumerate(json.load(sys.stdin).items()):
    os.mkdir(str(index))
    with contextlib.chdir(str(index)):
        with open("example.py", "w", encoding="utf-8") as file:
            file.write(code)
        try:
            exec(compile(code, os.path.abspath("example.py"), "exec"), {"__name__": "__main__"})
        except BaseException:
            failures[page] = traceback.format_exc()
        else:
            failures[page] = None
with open("failures.json", "w") as file:
    json.dump(failures, file)
"""


def name_of(page):
    return str(page.relative_to(ROOT))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def source_file(name):
    return next((path for path in (ROOT / "src/meshwright" / name, ROOT / name) if path.exists()), None)


def test_the_examples_run(tmp_path):
    blocks = {
        name_of(page): re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
        for page in PAGES
    }
    examples = {page: "\n".join(found) for page, found in blocks.items() if found}
    assert {"README.md", "CONTRIBUTING.md", "docs/guides/fine-tune.md"} <= examples.keys()
    job = subprocess.run(
        [sys.executable, "-c", RUN_PAGES],
        input=json.dumps(examples),
        capture_output=True,
        text=True,
        env=os.environ | {"MESHWRIGHT_DEVICE": "cpu"},
        cwd=tmp_path,
    )
    assert job.returncode == 0, job.stderr
    failures = json.loads((tmp_path / "failures.json").read_text())
    assert failures.keys() == examples.keys()
    assert not any(failures.values()), "\n".join(f"{page}: {why}" for page, why in failures.items() if why)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_relative_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_readme_lists_every_page():
    readme = prose(ROOT / "README.md")
    assert not [page for page in ROOT.glob("docs/**/*.md") if f"]({name_of(page)})" not in readme]


@pytest.mark.parametrize("page", sorted(FOR_CONTRIBUTORS), ids=name_of)
def test_the_source_files_that_a_page_names_exist(page):
    names = re.findall(r"`(\w+/[a-z0-9_./-]*|\w+\.(?:py|toml))`", prose(page))
    assert names
    assert not [name for name in names if not source_file(name)]


def test_the_walk_names_functions_where_they_are():
    pairs = re.findall(r"`([\w.]+)`\s+in\s+`([\w/]+\.py)`", prose(ROOT / "CONTRIBUTING.md"))
    assert pairs
    for name, file in pairs:
        source = source_file(file).read_text(encoding="utf-8")
        for part in name.split("."):
            assert re.search(rf"\b(def|class) {part}\b|^{part}\b", source, re.MULTILINE), (name, file)
