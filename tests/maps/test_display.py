"""What Jupyter shows."""

import base64
import xml.etree.ElementTree as xml

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import mtt
from mtt import Measure


def page(value):
    """Parsed strictly, so that a text which is not escaped fails."""
    markup = value._repr_html_().replace('">', '"/>')  # only img has attributes
    return xml.fromstring(f"<div>{markup}</div>")


def marks(value, tag):
    """For each picture, the attributes of its elements of one kind."""
    sources = [image.get("src").split(",")[1] for image in page(value).iter("img")]
    pictures = [xml.fromstring(base64.b64decode(source)) for source in sources]
    return [[mark.attrib for mark in picture.iterfind(f".//{{*}}{tag}")] for picture in pictures]


def cells(value):
    return [[cell.text for cell in row] for row in page(value).iter("tr")]


def test_discs_have_the_places_and_the_weights_of_the_live_atoms():
    mu = Measure([[0, 0], [2, 0], [np.nan, 9], [0, 1]], [4, 1, 0, 1])
    (discs,) = marks(mu, "circle")
    x, y, r = (np.array([float(disc[name]) for disc in discs]) for name in ("cx", "cy", "r"))
    np.testing.assert_allclose(r**2 / (r**2).sum(), [4 / 6, 1 / 6, 1 / 6], atol=1e-3)
    assert (x[0], y[0]) == (x[2], y[1])
    assert x[1] - x[0] == 2 * (y[0] - y[2]) > 0  # upright, and not stretched
    assert page(mu).findtext("pre") == repr(mu)


def test_stems_have_the_weights_as_heights():
    ((stems,),) = marks(Measure([[5], [7]], [1, 4]), "path")
    low, high = (float(stem.split("v-")[1]) for stem in stems["d"].split("M")[1:])
    assert high == 4 * low > 0


def test_a_large_measure_stays_small_and_keeps_its_heavy_atom():
    points = np.random.default_rng(0).normal(size=(100_000, 3))
    mu = Measure(points, np.r_[np.ones(99_999), 99_999])
    areas = np.array([float(disc["r"]) ** 2 for disc in marks(mu, "circle")[0]])
    assert len(mu._repr_html_()) < 150_000
    assert areas[-1] / areas.sum() == pytest.approx(0.5, abs=0.05)


def test_a_batch_shows_its_first_few_and_a_dirac_mass_its_one_atom():
    assert [len(discs) for discs in marks(Measure(np.ones((3, 5, 1, 2))), "circle")] == [1] * 4


def test_what_has_no_values_falls_back_to_text():
    mu, seen = Measure(np.eye(2)), []
    jax.jit(lambda mu: seen.append(mu._repr_html_()))(mu)
    assert seen == [None]
    assert jax.tree.map(jnp.shape, mu)._repr_html_() is None
    assert marks(jax.tree.map(lambda x: x * np.nan, mu), "circle") == []


def test_a_model_lists_its_parts_with_all_its_parameters():
    model = mtt.Transformer(2, 3, width=8, depth=2, rngs=nnx.Rngs(0))
    rows = {name: (kind, int(count)) for name, kind, count in cells(model)[1:]}
    assert rows["output"] == ("Linear", 8 * 3 + 3)
    assert rows["blocks.layers[1]"][0] == "Block"
    parameters = jax.tree.leaves(nnx.state(model, nnx.Param))
    assert sum(n for _, n in rows.values()) == sum(x.size for x in parameters)
    assert "<lambda>" in page(mtt.Pointwise(lambda x: x)).findtext("code")
    deep = cells(mtt.Chain(*(mtt.Pointwise(jnp.sin) for _ in range(40))))
    assert len(deep) < 20
    assert deep[-1][0] == "layers[39]"


def test_a_report_is_a_table_with_what_it_left_out():
    task = mtt.Task(lambda key: (Measure([[0.0], [1]]), jnp.eye(2, 1)), lambda mu, x: x + 0.5)
    report = mtt.evaluate(mtt.Pointwise(lambda x: x), task, count=1)
    assert ["mean_error", "0.5"] in cells(report)
    assert "Left out: domain_error, as the task has no domain." in page(report).itertext()


def test_a_comparison_escapes_the_names_of_columns():
    figures = {"transformer": {"MAE of <a&b>": 0.25}, "ridge": {"MAE of <a&b>": 2}}
    shown = cells(mtt.Comparison(figures, 3, [], ["1 < 2"]))
    assert shown == [["On 3 groups", "MAE of <a&b>"], ["transformer", "0.25"], ["ridge", "2"]]


def test_a_result_draws_its_loss_on_a_log_scale():
    def result(losses):
        return mtt.FitResult(mtt.Pointwise(jnp.sin), {"loss": np.array(losses)}, "It <broke>.")

    ((line,),) = marks(result([100, 10, 1.0]), "polyline")
    y = [float(corner.split(",")[1]) for corner in line["points"].split()]
    assert y[1] - y[0] == y[2] - y[1] > 0
    assert "It <broke>." in page(result([])).itertext()
