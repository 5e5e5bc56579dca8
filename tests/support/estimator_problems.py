"""Examples for the estimators' layer, and a quick way to fit its simple methods alone."""

import numpy as np

from mtt.distributed import Layout
from mtt.sklearn import Examples, Schema, Settings, Workspace, learn, set_up
from mtt.sklearn._data._arguments import conditions_of, covariates_of, samples_of

SMALL = {"width": 8, "depth": 1, "heads": 2, "folds": 2}
DRUGS = ["shift", "widen"] * 7


def examples_of(x, y, given=None, families=None):
    """y holds a measure, a class or a number for each group."""
    count = len(x)
    if np.ndim(y[0]) == 2:
        schema, y = Schema("measure"), samples_of(y)
    elif np.asarray(y).dtype.kind == "i":
        schema = Schema("label", ("y",), tuple(map(str, range(max(y) + 1))))
    else:
        schema, y = Schema("label", ("y",)), np.reshape(y, (count, 1))
    schema = schema._replace(given=conditions_of(given, count))
    families = np.arange(count) if families is None else np.asarray(families)
    covariates = covariates_of(given, schema.given, count)
    return Examples(schema, samples_of(x), y, covariates, families, np.ones(count))


def simply(examples, **settings):
    """What the layer learns without any network, which takes no compilation."""
    return learn(set_up(examples, Settings(**settings)), Workspace(), with_networks=False)


def predicted(learnt, x, given=None, method=None):
    covariates = covariates_of(given, learnt.predictor.coding.schema.given, len(x))
    return learnt.predictor.predict(samples_of(x), covariates, method, Layout())


def treated():
    """Seven kinds of cells, each under two drugs."""
    rng = np.random.default_rng(0)
    centres = np.linspace([-1, 1], [1, -1], 7).repeat(2, 0)[:, None]
    before = centres + rng.normal(size=(7, 60, 2)).repeat(2, 0)
    after = centres + rng.normal(size=(14, 60, 2)) * np.tile([1, 2], 7)[:, None, None]
    after[::2] += [4, 0]
    return 100 + 10 * before, 100 + 10 * after
