"""Finishes such a run, by training its network as its own recipe says."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from flax import nnx

from mtt._util import Json
from mtt.distributed import Layout
from mtt.maps import Ensemble, Flow, InContextMap
from mtt.measure import Ragged
from mtt.models import GeometricTransformer, Transformer
from mtt.runs._data import Data
from mtt.runs._earlier._recipe import Recipe
from mtt.sklearn import (
    Coding,
    Examples,
    Learnt,
    NamedLoss,
    Predictions,
    Predictor,
    Samples,
    Settings,
    Workspace,
    concatenated,
    in_float32,
    learn,
    of_one_network,
    resumed,
    set_up,
)
from mtt.tables import Key
from mtt.tasks import Dataset
from mtt.training import checkpoint_period

Plan = dict[str, Json]


def resume(
    recipe: Recipe,
    settings: Settings,
    data: Data,
    split: dict[str, list[Key]],
    folds: list[list[Key]],
    workspace: Workspace,
) -> tuple[Learnt, Predictor]:
    """Return the network with its held-out predictions, and today's simple methods beside it."""
    examples, layout, notes = data.examples(), Layout.of(workspace.mesh), []

    def fitted(train: Examples, validation: Examples | None, name: str) -> list[Predictor]:
        network = _trained(recipe.plan, settings.seed, train, validation, name, workspace, notes)
        simple = learn(
            set_up(train, settings._replace(folds=None, components=0)),
            workspace,
            with_networks=False,
        )
        return [of_one_network(network, examples.schema, *recipe), simple.predictor]

    train, validation, test = (data.places(split[part]) for part in ("train", "validation", "test"))
    main = fitted(examples.take(train), examples.take(validation) if len(validation) else None, "")
    parts = [(test, main)]
    for fold, held_out in enumerate(map(data.places, folds), 1):
        # The numbers go on from those of the earlier folds' checkpoints, which had other scales.
        rest, name = examples.take(np.setdiff1d(train, held_out)), f"-fold-{len(folds) + fold}"
        parts.append((held_out, fitted(rest, None, name)))

    scored, predicted = [np.arange(0)], []
    for held_out, (network, simple) in parts:
        if len(known := held_out[simple.knows(data.given[held_out])]):
            scored.append(known)
            some = examples.take(known)
            predicted.append(network.predict_all(some, layout) | simple.predict_all(some, layout))
    names = [
        x for x in next(iter(predicted), ()) if x != "blend" and all(x in p for p in predicted)
    ]
    joined = {name: _joined([part[name] for part in predicted]) for name in names}
    return Learnt(main[0], examples.take(np.concatenate(scored)), joined, {}, notes, []), main[1]


def _trained(
    plan: Plan,
    seed: int,
    train: Examples,
    validation: Examples | None,
    name: str,
    workspace: Workspace,
    notes: list[str],
) -> InContextMap:
    """Train each member on from its checkpoint, and return the mean of the best networks."""
    assert workspace.folder is not None
    coding = Coding(train.schema, plan["head"], plan["x"], plan["y"], plan["c"])
    networks = []
    for index in range(plan["members"]):
        own_seed = (seed + index * 2**16) % 2**32
        member = f"-member-{index + 1}" if index else ""
        log = Workspace().log if name or member else workspace.log
        result = resumed(
            coding.with_head(_body(plan, [_network(plan, train, own_seed)])),
            _dataset(plan, train, plan["noise"]),
            plan["steps"],
            notes,
            batch_size=plan["batch_size"],
            objective=NamedLoss(plan["loss"]),
            optimizer=plan["optimizer"],
            learning_rate=plan["learning_rate"],
            validation=validation and _dataset(plan, validation, 0),
            every=checkpoint_period(plan["steps"]),
            callback=lambda now, log=log: log(now.history),
            seed=own_seed,
            progress=workspace.progress,
            checkpoints=workspace.folder / f"checkpoint{name}{member}",
            mesh=workspace.mesh,
        )
        log(result.history)
        body = getattr(result.best, "body", result.best)
        networks.append(body.field if isinstance(body, Flow) else body)
    return _body(plan, networks)


def _network(plan: Plan, examples: Examples, seed: int) -> InContextMap:
    dim, schema = examples.inputs.dim, examples.schema
    moves = plan["head"] in ("pushforward", "flow")
    kind = Transformer
    if plan["model"] == "geometric":
        kind = functools.partial(
            GeometricTransformer,
            space=plan["space"],
            move_features=moves and 0 < plan["space"] < dim,
        )
    network = kind(
        dim,
        dim if moves else len(schema.classes or schema.targets) or 1,
        **{name: plan[name] for name in ("width", "depth", "heads", "octaves")},
        residual=plan["head"] == "pushforward",
        covariates=examples.given.shape[1] + (plan["head"] == "flow"),
        rngs=nnx.Rngs(seed),
    )
    network.units.freeze()
    return network


def _body(plan: Plan, networks: list[InContextMap]) -> InContextMap:
    mean = networks[0] if len(networks) == 1 else Ensemble(networks)
    if plan["head"] != "flow":
        return mean
    return Flow(mean, steps=8, method="midpoint", time_dependent=True)


def _dataset(plan: Plan, examples: Examples, noise: float) -> Dataset:
    def scaled(samples: Samples, scale: Callable[[np.ndarray], np.ndarray]) -> Ragged:
        measures = samples.ragged()
        return in_float32(replace(measures, points=scale(measures.points)))

    y, y_scale = examples.y, plan["y"] or np.asarray
    if examples.schema.kind == "measure":
        y = scaled(y, plan["y"] or plan["x"])
    elif examples.schema.kind == "rows":
        y = [y_scale(rows).reshape(len(rows), -1) for rows in y]
    else:
        y = y_scale(y)
    given = plan["c"] and plan["c"](examples.given)
    if plan["noise"]:
        covariates = {} if given is None else {"covariates": given}
        given = {"noise": np.full(examples.count, noise, float), **covariates}
    squash = np.tanh if plan["squash"] else np.asarray
    inputs = scaled(examples.inputs, lambda x: squash(plan["x"](x)))
    return Dataset(inputs, y, given, plan["max_atoms"], holdout=0)


def _joined(parts: list[Predictions]) -> Predictions:
    measures = [part for part in parts if isinstance(part, Ragged)]
    if not measures:
        return np.concatenate(parts)  # pyright: ignore[reportCallIssue, reportArgumentType]
    return concatenated([atoms for part in measures for atoms in Samples.of(part).groups])
