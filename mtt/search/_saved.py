"""The names under which this package's classes are pickled. They must never change."""

from mtt.saving import add_pickled
from mtt.search._worst_case import WorstCase
from mtt.search._worst_causal_case import WorstCausalCase

add_pickled("WorstCase", WorstCase)
add_pickled("WorstCausalCase", WorstCausalCase)
