"""Gradient ascent over measures, to find the input on which a model is worst.

Users reach these searches through `mtt.theory` and `mtt.evaluate`, which both build on them.
"""

from mtt.search import _saved as _saved
from mtt.search._ascent import Candidate, Scored, SearchSpace, climb, highest
from mtt.search._box import Box
from mtt.search._models import Signature, input_dim
from mtt.search._worst_case import WorstCase, worst_case
from mtt.search._worst_causal_case import WorstCausalCase, worst_causal_case

__all__ = [
    "Box",
    "Candidate",
    "Scored",
    "SearchSpace",
    "Signature",
    "WorstCase",
    "WorstCausalCase",
    "climb",
    "highest",
    "input_dim",
    "worst_case",
    "worst_causal_case",
]
