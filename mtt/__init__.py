from mtt import kernels
from mtt.kernels import attend
