"""Tucker decomposition, whose cores also compress a tensor for CP."""

from tnd.decomposition.tucker.problem import METHOD as METHOD
