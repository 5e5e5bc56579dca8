"""Theorem 1 and Lemma 2 of Furuya, de Hoop and Peyré (ICLR 2025), as code that runs."""

from mtt.theory._algebra import Expression, concatenate, elementary
from mtt.theory._bounds import Verdict, check_bounds, fixed_width
from mtt.theory._integral import compile_integral
from mtt.theory._inversion import Probe, Recovered, recover, separate
from mtt.theory._laplace import laplace, random_probes
from mtt.theory._proof import compile_expression
from mtt.theory._search import WorstCase, worst_case

__all__ = [
    "Expression",
    "Probe",
    "Recovered",
    "Verdict",
    "WorstCase",
    "check_bounds",
    "compile_expression",
    "compile_integral",
    "concatenate",
    "elementary",
    "fixed_width",
    "laplace",
    "random_probes",
    "recover",
    "separate",
    "worst_case",
]
