"""Former names, until their last users have switched."""

from types import SimpleNamespace

from mtt.tasks._example import Example

Example._form = property(lambda e: SimpleNamespace(y_is_exact=e.exact, y_has_rows=e.per_query))


def formed(form, mu, x, y, given):
    return Example(mu, x, y, given, per_query=form.y_has_rows, exact=form.y_is_exact)


def has_rows(example):
    return bool(example.per_query)


def asks_at_atoms(example):
    return example.queries_are_atoms


def with_shared_atoms(example):
    return example
