"""Learns to move atoms that have very many columns. Each fold has components of its own.

Components that had seen a fold's targets would know the direction of their response. So an example
is always scored in the components of the fold that holds it out.
"""

from collections.abc import Callable
from dataclasses import replace

from mtt.measure import Indices, Ragged
from mtt.sklearn._data._examples import Examples
from mtt.sklearn._data._samples import Samples
from mtt.sklearn._learning import _column_transport as column_transport
from mtt.sklearn._learning._choosing import Choice
from mtt.sklearn._learning._column_transport import Setting
from mtt.sklearn._learning._problem import Candidate, Problem
from mtt.sklearn._learning._reducing import reduced, refitted
from mtt.sklearn._learning._setup import Setup
from mtt.sklearn._maps._moved import Moved
from mtt.sklearn._maps._reduction import ALL_SHARES, COLUMN_TRANSPORT, NO_SHARES, Reduction, Shares
from mtt.sklearn._scores._verdict import BLEND

Candidates = dict[str, Candidate]


class FoldComponents:
    """The components of each fold, and the problem in which each example has those of its own."""

    def __init__(self, setup: Setup, whole: Problem) -> None:
        assert setup.reduction is not None
        assert whole.folds is not None
        self._setup, self._whole, self._folds = setup, whole, whole.folds
        self.reductions = [
            refitted(setup.reduction, setup.original.take(train)) for _, train, _ in whole.splits()
        ]
        self._views = [
            setup._replace(examples=reduced(setup.original, reduction)).scaled()
            for reduction in self.reductions
        ]

        def own(sides: list[Samples]) -> Samples:
            groups = [sides[fold].groups[i] for i, fold in enumerate(self._folds)]
            return replace(sides[0], groups=groups)

        inputs, y = own([view.inputs for view in self._views]), own([v.y for v in self._views])
        self.problem = replace(whole, examples=whole.examples._replace(inputs=inputs, y=y))

    def candidates(self, fit: Callable[[Problem], Candidates]) -> Candidates:
        """Fit the methods in each fold's components, and once more in those of all the examples."""
        by_fold = [
            fit(replace(self._whole, examples=view, only_fold=fold))
            for fold, view in enumerate(self._views)
        ]
        final = fit(replace(self._whole, only_fold=len(by_fold)))  # which holds nothing out
        return {
            name: candidate._replace(by_fold=[found[name].by_fold[0] for found in by_fold])
            for name, candidate in final.items()
        }


class MeanEffects:
    """The last choice, which is made in the columns: how much column transport counts.

    Attributes:
        final: The reduction that predicts for new groups.
    """

    def __init__(
        self, setup: Setup, problem: Problem, choice: Choice, of_folds: list[Reduction]
    ) -> None:
        assert setup.reduction is not None
        self._setup, self._problem, self._choice = setup, problem, choice
        self._of_folds, self.final = of_folds, setup.reduction
        examples = setup.original.take(problem.scored_indices)
        # With only some of the examples, a condition would be taken for its nearest neighbour.
        if examples.count < problem.examples.count or not column_transport.is_affordable(examples):
            return
        # If the components showed no response, a gain in them would be chance. Slopes would gain
        # even on pure noise, as they draw a sample's mean towards those of the others.
        shows_none = bool(choice.out_of_fold and choice.doubts)
        transports = column_transport.variants(examples, setup.reduction, not shows_none)
        if not choice.out_of_fold:
            self.final = setup.reduction.with_transport(transports[-1], ALL_SHARES)
            return

        folds = problem.scored_folds
        moves = self._moves(BLEND)
        choose = column_transport.chooser(
            transports, folds, of_folds, moves.mean(moves.points), keeps_moves=shows_none
        )
        self.final = setup.reduction.with_transport(*choose(choice.is_scored))

        def of_fold(fold: int) -> Setting:
            transport, shares = choose(choice.is_scored & (folds != fold))
            return Setting(column_transport.without(transport, folds == fold), shares)

        self._of_folds = [x.with_transport(*of_fold(fold)) for fold, x in enumerate(of_folds)]

    def in_words(self) -> list[str]:
        """Say what the table of shares leaves out."""
        across = self.final.shares[1]
        words = (
            f"Beyond the components, the blend takes {across:.0%} of {COLUMN_TRANSPORT}'s effect."
        )
        return [words] if across else []

    def out_of_fold(self, shown: Indices, held_out: Examples) -> dict[str, list[Moved]]:
        """Return each method's predictions in the columns, for these of the scored examples."""
        if not self._choice.out_of_fold:
            return {}
        folds = self._problem.scored_folds[shown]

        def predictions(method: str, shares: Shares | None, stays: bool = False) -> list[Moved]:
            moves = self._moves(method)
            reductions = [
                x if shares is None else x.with_transport(x.transport, shares)
                for x in self._of_folds
            ]
            parts = zip(held_out.inputs.groups, shown, folds, held_out.given, strict=True)
            return [
                Moved(atoms, (not stays) * moves.points[moves.span(i)], reductions[fold], c)
                for atoms, i, fold, c in parts
            ]

        found = {
            name: predictions(name, NO_SHARES) for name in self._choice.out_of_fold if name != BLEND
        }
        if self.final.transport is not None:
            found[COLUMN_TRANSPORT] = predictions(BLEND, ALL_SHARES, stays=True)
        return found | {BLEND: predictions(BLEND, None)}

    def _moves(self, method: str) -> Ragged:
        """Return the out-of-fold change in the components of each scored atom."""
        inputs, spreads = self._problem.scored.inputs.ragged(), self._setup.coding.x.spread
        return replace(inputs, points=(self._choice.out_of_fold[method] - inputs.points) * spreads)
