"""All that a release of JAX can break lies in `mtt/_jax`."""

import ast
import pathlib

import pytest

PACKAGE = pathlib.Path(__file__).parents[2] / "mtt"
INTERNALS = ("jax.extend", "jax.core", "jax.interpreters", "jax._src", "jaxlib")


def names_used(source):
    """The dotted names that some code imports, or reaches as attributes."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


def internals_used(source):
    prefixes = tuple(f"{module}." for module in INTERNALS)
    return [name for name in names_used(source) if f"{name}.".startswith(prefixes)]


def test_no_other_file_uses_the_internals():
    users = [path for path in PACKAGE.rglob("*.py") if internals_used(path.read_text("utf-8"))]
    assert {path.parent for path in users} == {PACKAGE / "_jax"}, users


@pytest.mark.parametrize(
    "source",
    [
        "import jaxlib",
        "import jax.extend.backend",
        "from jax import core",
        "from jax.interpreters import ad",
        "def f():\n    from jax._src import xla_bridge",
        "import jax\njax.core.Tracer",
    ],
)
def test_each_way_to_reach_them_is_seen(source):
    assert internals_used(source)
