"""What the package and its manual promise about themselves."""

import inspect
import pathlib
import re
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

import mtt

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("notebooks/*.ipynb")]


def test_ci_installs_each_dependency_at_its_lower_bound():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    pins = dict(re.findall(r"^(\S+)==(\S+)", (ROOT / ".ci/oldest.txt").read_text("utf-8"), re.M))
    for line in project["dependencies"] + project["optional-dependencies"]["pretrained"]:
        requirement = Requirement(line)
        (lowest,) = (bound.version for bound in requirement.specifier if bound.operator == ">=")
        assert Version(pins[requirement.name]) == Version(lowest), line


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = page.read_text("utf-8")
    for file, anchor in re.findall(r"\]\(([\w./-]+\.\w+|(?=#))(?:#([\w-]+))?\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_site_lists_every_page_once():
    listed = re.findall(r'"([\w./-]+\.md)"', (ROOT / "zensical.toml").read_text("utf-8"))
    pages = (ROOT / "docs").glob("**/*.md")
    assert sorted(listed) == sorted(page.relative_to(ROOT / "docs").as_posix() for page in pages)


def public_names(module):
    """List a module's functions and classes. One that `mtt` also exports is documented there."""
    return [
        f"{module.__name__}.{name}"
        for name in module.__all__
        if not inspect.ismodule(getattr(module, name))
        and (module is mtt or getattr(module, name) is not getattr(mtt, name, None))
    ]


def test_the_reference_lists_every_public_name_once():
    exported = [getattr(mtt, name) for name in mtt.__all__]
    for module in (mtt, mtt.sklearn, *filter(inspect.ismodule, exported)):
        page = ROOT / "docs" / "reference" / f"{module.__name__}.md"
        listed = re.findall(r"^::: (\S+)$", page.read_text("utf-8"), re.M)
        assert sorted(listed) == sorted(public_names(module))


def test_the_readme_lists_every_notebook():
    readme = (ROOT / "README.md").read_text("utf-8")
    for page in ROOT.glob("notebooks/*.ipynb"):
        assert f"({page.relative_to(ROOT).as_posix()})" in readme
