"""CP decomposition."""

from tnd.decomposition.cp.problem import METHOD as METHOD
