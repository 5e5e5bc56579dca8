"""A table's measures, with what is to be predicted of them."""

from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from mtt.tables._groups import Columns, Groups
from mtt.tables._names import listed

if TYPE_CHECKING:
    from mtt.tables._cells import Cells

Kind = Literal["rows", "label", "measure"]
# Numbers (count, k) or classes (count,), for each row or each group. Or a measure for each group.
Targets = Any

Table = object  # the path of a file, or a frame of any library

_MOST_WHOLE_CLASSES = 20
_MOST_CLASSES = 10_000


class Question(NamedTuple):
    """What is to be predicted, from which columns."""

    columns: Columns
    kind: Kind
    targets: tuple[str, ...]  # their columns
    classes: tuple[str, ...] | None = None


class Data(NamedTuple):
    """Measures and their targets, in the same order."""

    question: Question
    inputs: Groups
    y: Targets

    def take(self, groups: np.ndarray) -> "Data":
        """Some of the groups."""
        if self.question.kind == "measure":
            y = self.y.take(groups)
        else:
            y = self.y[self.inputs.rows(groups) if self.question.kind == "rows" else groups]
        return Data(self.question, self.inputs.take(groups), y)

    @property
    def weights(self) -> np.ndarray:
        """What each number or class counts for. The groups count equally."""
        each = self.inputs.shares if self.question.kind == "rows" else np.ones(len(self.inputs))
        return each / len(self.inputs)


def read_data(
    question: Question, table: Table, target_table: Table, classify: bool | None, notes: list[str]
) -> Data:
    """Unless `classify` settles it, the cells decide whether the targets are classes."""
    from mtt.tables._grouping import grouped
    from mtt.tables._numbers import numbers
    from mtt.tables._sources import read_cells

    columns, kind, targets, _ = question
    cells = read_cells(table, list(dict.fromkeys([*columns.names, *targets])))
    if kind == "measure":
        inputs = grouped(cells, columns)
        del cells  # before the second table is read
        others = read_cells(target_table, columns.names, "The frame of targets")
        return Data(
            question, inputs, _matched(inputs, grouped(others, columns), others.table, notes)
        )

    guess = classify is None and kind == "label"
    if classify is None:
        classify = len(targets) == 1 and _are_words(cells, targets[0])
    values = numbers(cells, [*columns.points, *(() if classify else targets)], columns.weights)
    inputs = grouped(cells, columns, values)
    if guess and not classify:
        classify = _are_codes(values[targets[0]][inputs.order[inputs.starts[:-1]]])
    if classify:
        classes, y = _classes(cells, targets[0], question.classes, notes)
        question = question._replace(classes=classes)
    else:
        y = np.stack([values[name] for name in targets], 1)
    y = y[inputs.order]
    return Data(question, inputs, y if kind == "rows" else _per_group(cells, targets[0], inputs, y))


def _are_words(cells: "Cells", name: str) -> bool:
    """Whether no cell is a number. A column of both kinds is refused."""
    from mtt.tables._numbers import are_numbers

    if cells.columns[name].dtype.is_numeric():
        return False
    text = cells.text(name)
    numeric = are_numbers(text)
    if numeric.any() and not numeric.all():
        index = int(numeric.argmin())
        raise cells.fault(
            index,
            name,
            f"{text[index]!r:.80} is not a number, though other cells are. Correct it, or choose "
            "the loss cross-entropy to take all of them as classes.",
        )
    return not numeric.any()


def _are_codes(labels: np.ndarray) -> bool:
    """Whether they are a few whole numbers, each of which recurs."""
    distinct = np.unique(labels)
    few = len(distinct) <= min(_MOST_WHOLE_CLASSES, len(labels) // 3)
    return few and len(distinct) > 1 and bool((distinct == distinct.round()).all())


def _classes(
    cells: "Cells", name: str, known: tuple[str, ...] | None, notes: list[str]
) -> tuple[tuple[str, ...], np.ndarray]:
    """The classes, and each row's number among them. One that a run never met gets −1."""
    # Programs spell these in their own ways, and a class must be the same from each of them.
    text = cells.text(name).str.replace(r"^(-?\d+)\.0+$", "$1")
    text = text.str.replace("^(True|TRUE)$", "true").str.replace("^(False|FALSE)$", "false")
    found = text.unique().sort().to_list()
    if known is not None:
        text = text.replace(_respelled(found, known))
        found = text.unique().sort().to_list()
    if known is None and not 1 < len(found) <= _MOST_CLASSES:
        raise ValueError(
            f"The column {name!r} must hold from 2 to {_MOST_CLASSES:,} classes, but it holds "
            f"{len(found):,}: {listed(found, 5)}."
        )
    classes = tuple(found) if known is None else known
    if set(found).isdisjoint(classes):
        raise ValueError(
            f"The column {name!r} holds {listed(found, 5)}, but the run's classes are "
            f"{listed(classes, 5)}."
        )
    new = sorted(set(found) - set(classes))
    if new:
        notes.append(f"Classes that the run never met count as errors: {listed(new, 5)}.")
    numbered = {label: i for i, label in enumerate(classes)}
    return classes, text.replace_strict(numbered, default=-1).to_numpy().astype(np.int32)


def _respelled(found: list[str], known: tuple[str, ...]) -> dict[str, str]:
    """For each class, the run's own spelling of it, as of a date that came through Parquet."""
    import polars as pl

    from mtt.tables._keys import standard_spelling

    theirs = dict(zip(standard_spelling(pl.Series(known)), known, strict=True))
    theirs |= dict(zip(known, known, strict=True))
    pairs = zip(found, standard_spelling(pl.Series(found)), strict=True)
    return {name: theirs.get(name, theirs.get(standard, name)) for name, standard in pairs}


def _per_group(cells: "Cells", name: str, inputs: Groups, y: np.ndarray) -> np.ndarray:
    firsts = inputs.starts[:-1]
    differs = (y != y[firsts[inputs.owners]]).ravel()
    if differs.any():
        row = int(differs.argmax())
        group = inputs.owners[row]
        index = int(inputs.order[row])
        first = int(inputs.order[firsts[group]])
        raise cells.fault(
            index,
            name,
            f"the group {inputs.names[group]} has the label {cells.columns[name][index]!r} here, "
            f"and {cells.columns[name][first]!r} in row {cells.row(first)}. A label is one value "
            "for each group, and a target one for each row.",
        )
    return y[firsts]


def _matched(inputs: Groups, targets: Groups, table: str, notes: list[str]) -> Groups:
    missing = [key for key in inputs if key not in targets]
    if missing:
        raise ValueError(
            f"{table} has no target for {len(missing):,} of the {len(inputs):,} groups: "
            f"{listed(missing, 5)}. Its first group is {targets.names[0]}."
        )
    spare = [key for key in targets if key not in inputs]
    if spare:
        unused = f"{len(spare):,} groups of the targets have no input, and are not used"
        notes.append(f"{unused}: {listed(spare, 2)}.")
    return targets.take(np.array([targets.numbers[key] for key in inputs]))
