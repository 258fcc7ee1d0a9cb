from tests.support.results import fit as fit
from tests.support.results import x as x
