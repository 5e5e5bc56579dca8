"""The theory of in-context maps, as code that runs.

Lemma 2 and Theorems 1 and 2 are those of Furuya, de Hoop and Peyré, "Transformers are Universal
In-context Learners" (ICLR 2025). The module also has Lipschitz constants and Gaussian flows.
"""

from mtt.search import WorstCase, WorstCausalCase, worst_case, worst_causal_case
from mtt.theory import _saved as _saved
from mtt.theory._algebra import Expression, concatenate, elementary
from mtt.theory._bounds import Verdict, check_bounds, fixed_width
from mtt.theory._circuit import squared_relu as squared_relu
from mtt.theory._compiled import Compiled as Compiled
from mtt.theory._gaussian import BlowUpError, Gaussian, gaussian_flow
from mtt.theory._integral import compile_integral
from mtt.theory._inversion import Probe, Recovered, recover, separate
from mtt.theory._laplace import laplace, random_probes
from mtt.theory._lipschitz import lipschitz
from mtt.theory._lipschitz_search import Steepest, worst_lipschitz
from mtt.theory._proof import compile_expression

__all__ = [
    "BlowUpError",
    "Expression",
    "Gaussian",
    "Probe",
    "Recovered",
    "Steepest",
    "Verdict",
    "WorstCase",
    "WorstCausalCase",
    "check_bounds",
    "compile_expression",
    "compile_integral",
    "concatenate",
    "elementary",
    "fixed_width",
    "gaussian_flow",
    "laplace",
    "lipschitz",
    "random_probes",
    "recover",
    "separate",
    "worst_case",
    "worst_causal_case",
    "worst_lipschitz",
]
