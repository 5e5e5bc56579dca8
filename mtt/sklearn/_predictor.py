"""`Predictor`: the fitted methods with their units. An estimator holds one, and so does a run."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from flax import nnx
from jaxtyping import Bool, Float

from mtt._util import Json, listed
from mtt.distributed import Layout
from mtt.maps import Chain, InContextMap, Model, Pointwise, Recoded, Reweighting
from mtt.measure import Indices, Ragged
from mtt.models import Pushforward, Readout
from mtt.sklearn._data._examples import Condition, Examples, Given, Schema
from mtt.sklearn._data._ranges import (
    Codes,
    Ranges,
    check_conditions,
    refuse_raw_counts,
    warn_of_other_units,
    warn_of_strays,
)
from mtt.sklearn._data._samples import Samples
from mtt.sklearn._data._scale import Scale
from mtt.sklearn._learning._baselines import NO_CHANGE
from mtt.sklearn._maps._blend import Blend
from mtt.sklearn._maps._moved import components_of, moved
from mtt.sklearn._maps._outputs import Evaluator, Outputs
from mtt.sklearn._maps._reduction import (
    ALL_SHARES,
    COLUMN_TRANSPORT,
    NO_SHARES,
    OnComponents,
    Reduction,
)
from mtt.sklearn._maps._warp import BothScales
from mtt.sklearn._scores._comparison import Comparison
from mtt.sklearn._scores._judging import Predictions
from mtt.sklearn._scores._scoring import compare
from mtt.sklearn._scores._verdict import BLEND


class Coding(NamedTuple):
    """How the user's values become those of the methods, and back."""

    schema: Schema
    head: str | None  # for a measure: "reweighting", "pushforward" or "flow"
    x: Scale
    y: Scale | None  # classes and reweighted measures need none
    c: Scale | None  # of the covariates, if there are any
    space: int | None = None  # the columns before the features, if there are any

    def coded(self, given: Given, covariates: BothScales | None) -> Given:
        """Scale the covariates, and pass them through their map if they have one."""
        if self.c is not None:
            given = self.c(given)
        return given if covariates is None else np.asarray(covariates(given))

    def decoded(self, outputs: Outputs, inputs: Samples) -> Predictions:
        """Turn a method's outputs on these inputs into predictions."""
        if self.y is not None:
            outputs = self.y.undo(outputs)
        if self.head is None:
            return outputs
        measures = inputs.ragged()
        if self.head == "reweighting":
            return _reweighted(measures, outputs[:, 0])
        if self.space is not None:  # a change of units and back would round the features
            outputs = np.hstack([outputs[:, : self.space], measures.points[:, self.space :]])
        return replace(measures, points=outputs)

    def with_head(self, body: InContextMap) -> Model:
        """Return the model that the kind of target calls for."""
        if self.head == "reweighting":
            return Reweighting(body)
        if self.head is not None:
            return Pushforward(body)
        return Readout(body) if self.schema.kind == "label" else body


class Predictor(NamedTuple):
    """All that it takes to predict.

    Attributes:
        coding: The units.
        methods: The name of each member of the blend.
        shares: How much each counts in the blend.
        loss: The name of the loss that the transformer trained on.
        ranges: Those of the points in training.
        codes: The codes for missing values that lay outside those ranges.
        given_ranges: Those of the covariates.
        max_atoms: A context of so many atoms is never replaced by a coreset.
        blend: The calibrated methods and their weights, in the units of the coding.
        covariates: The map that the scaled covariates pass through, if any.
        reduction: The components, if there are very many columns. The coding, the ranges and the
            blend are then those of the components.
    """

    coding: Coding
    methods: tuple[str, ...]
    shares: tuple[float, ...]
    loss: str
    ranges: Ranges
    codes: Codes
    given_ranges: Ranges
    max_atoms: int
    blend: Blend
    covariates: BothScales | None
    reduction: Reduction | None = None

    @property
    def dim(self) -> int:
        """The number of the user's columns."""
        return len((self.reduction or self.coding.x).centre)

    @property
    def named_shares(self) -> dict[str, float]:
        """Each method's share, by its name."""
        shares = dict(zip(self.methods, self.shares, strict=True))
        if self.reduction is None or self.reduction.transport is None:
            return shares
        own, _ = self.reduction.shares
        return {name: (1 - own) * share for name, share in shares.items()} | {COLUMN_TRANSPORT: own}

    def knows(self, given: Given) -> Bool[np.ndarray, " groups"]:
        """Tell for each group whether training saw its classes of conditions."""
        is_class = ~self.coding.schema.number_columns
        return ~given[:, is_class & np.equal(self.given_ranges.high, 0)].any(1)

    def check(self, inputs: Samples, given: Given) -> None:
        """Warn of inputs and conditions that are unlike those of training."""
        check_conditions(given, self.coding.schema, self.given_ranges)
        ranges = self.ranges if self.reduction is None else Ranges(*self.reduction.ranges.tolist())
        refuse_raw_counts(inputs, ranges)
        if self.reduction is None:
            warn_of_strays(inputs.dense(), ranges, self.codes, self.coding.x)
        else:
            warn_of_other_units(inputs, ranges)

    def reduced(self, inputs: Samples) -> Samples:
        """Return the groups as the coding takes them: their components, or else their columns."""
        return inputs.dense() if self.reduction is None else components_of(self.reduction, inputs)

    def predict(
        self, inputs: Samples, given: Given, method: str | None, layout: Layout
    ) -> Predictions:
        """Predict by the method of this name, or by the blend."""
        method, names = method or BLEND, [*self.named_shares, BLEND]
        if method not in names:
            raise ValueError(f"method is one of {listed(names)}, got {method!r}.")
        reduced = self.reduced(inputs)
        evaluator = self._evaluator(reduced, given, layout)
        outputs = evaluator(self._map_of(method), np.arange(len(inputs)))
        is_finite = np.isfinite(outputs).all(1)
        if not is_finite.all():
            group = row = int(is_finite.argmin())
            if not evaluator.per_group:
                group = int(np.searchsorted(inputs.sizes.cumsum(), row, "right"))
            raise ValueError(
                f"The model has no finite prediction for the group {inputs.keys[group]}. Are its "
                "points in the units of training?"
            )
        return self._decoded(method, outputs, inputs, reduced, given)

    def predict_all(self, examples: Examples, layout: Layout) -> dict[str, Predictions]:
        """Predict by each method, and by the blend if there are several."""
        inputs, reduced, given = examples.inputs, self.reduced(examples.inputs), examples.given
        evaluator = self._evaluator(reduced, given, layout)
        everything = np.arange(examples.count)
        outputs = [evaluator(gamma, everything) for gamma in self.blend.members]
        named = dict(zip(self.methods, outputs, strict=True))
        if COLUMN_TRANSPORT in self.named_shares:
            named[COLUMN_TRANSPORT] = named[NO_CHANGE]
        if len(outputs) > 1:
            used = [outputs[j] for j in self.blend.used]
            named[BLEND] = evaluator.combined(self.blend, used, everything)
        return {name: self._decoded(name, y, inputs, reduced, given) for name, y in named.items()}

    def compare(
        self,
        examples: Examples,
        predicted: dict[str, Predictions],
        notes: list[str],
        folds: Indices | None = None,
    ) -> Comparison:
        """Score the predictions of each method. `folds` are those that held the examples out."""
        shares = self.named_shares
        return compare(examples, self.loss, predicted, notes, shares, folds, self.reduction)

    def scaled_given(self, given: Given) -> Given:
        """Return the covariates as the methods take them."""
        return self.coding.coded(given, self.covariates)

    def _map_of(self, method: str) -> InContextMap:
        if method == BLEND:
            return self.blend
        in_components = NO_CHANGE if method == COLUMN_TRANSPORT else method
        return self.blend.members[self.methods.index(in_components)]

    def _decoded(
        self, method: str, outputs: Outputs, inputs: Samples, reduced: Samples, given: Given
    ) -> Predictions:
        predicted, reduction = self.coding.decoded(outputs, reduced), self.reduction
        if reduction is None or not isinstance(predicted, Ragged):
            return predicted
        if method != BLEND:
            shares = ALL_SHARES if method == COLUMN_TRANSPORT else NO_SHARES
            reduction = reduction.with_transport(reduction.transport, shares)
        return moved(reduction, inputs, reduced, predicted, given)

    def _evaluator(self, inputs: Samples, given: Given, layout: Layout) -> Evaluator:
        scaled, is_label = replace(inputs, scale=self.coding.x), self.coding.schema.kind == "label"
        return Evaluator(scaled, self.scaled_given(given), is_label, layout, self.max_atoms)

    def in_users_units(self) -> InContextMap:
        """Return the blend between its scales, as a map in JAX."""
        _, _, x, y, c, _ = self.coding
        body = self.blend
        for code in (self.covariates, c and c.layer()):
            body = body if code is None else Recoded(body, code)
        after = [] if y is None else [Pointwise(y.layer(undo=True))]
        chain = Chain(Pointwise(x.layer()), body, *after)
        if self.reduction is None:
            return chain
        return Chain(OnComponents(self.reduction, chain, moves=self.coding.head is not None))

    def as_json(self) -> Json:
        """Return all but the maps, which `in_users_units` holds."""
        fields = self._asdict()
        del fields["blend"], fields["covariates"], fields["reduction"]
        return as_json(fields)

    @classmethod
    def from_json(cls, saved: Json, model: nnx.Module) -> "Predictor":
        """Join what `as_json` returned with a model that has `in_users_units` in it."""
        blend, covariates, reduction = body_of(model), None, None
        if isinstance(blend, OnComponents):
            blend, reduction = body_of(blend), blend.reduction
        while isinstance(blend, Recoded):
            covariates = blend.code if isinstance(blend.code, BothScales) else None
            blend = blend.body
        assert isinstance(blend, Blend)
        coding = saved["coding"]
        x, y, c = (coding[name] and Scale(**coding[name]) for name in "xyc")
        return cls(
            Coding(
                _schema_from_json(coding["schema"]), coding["head"], x, y, c, coding.get("space")
            ),
            tuple(saved["methods"]),
            tuple(saved["shares"]),
            saved["loss"],
            Ranges(**saved["ranges"]),
            saved["codes"],
            Ranges(**saved["given_ranges"]),
            saved["max_atoms"],
            blend,
            covariates,
            reduction,
        )


def body_of(model: nnx.Module) -> InContextMap:
    """Return what lies between the pointwise layers that change the units."""
    chain = getattr(model, "body", model)
    assert isinstance(chain, Chain)
    (body,) = (layer for layer in chain.layers if not isinstance(layer, Pointwise))
    return body


def as_json(value: Any) -> Json:
    """Turn each named tuple in a value into a dict."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {name: as_json(part) for name, part in value.items()}
    return list(map(as_json, value)) if isinstance(value, tuple) else value


def _schema_from_json(saved: Json) -> Schema:
    """Read a schema that `as_json` wrote."""
    given = (Condition(c["name"], c["classes"] and tuple(c["classes"])) for c in saved["given"])
    classes = saved["classes"] and tuple(saved["classes"])
    return Schema(saved["kind"], tuple(saved["targets"]), classes, tuple(given))


def _reweighted(measures: Ragged, scores: Float[np.ndarray, " rows"]) -> Ragged:
    """Return ν ∝ exp(scores) μ for each measure μ."""
    scores = np.where(measures.shares > 0, scores, -np.inf)
    peaks = np.maximum.reduceat(scores, measures.starts[:-1])
    tilt = np.exp(scores - peaks[measures.owners])[:, None]
    density = tilt / measures.mean(tilt)[measures.owners]
    return replace(measures, shares=measures.shares * density[:, 0])
