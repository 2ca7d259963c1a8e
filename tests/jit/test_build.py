"""The private copy of torch's `cpp_extension`. `test_loader.py` has real builds."""

import pytest

from gpuscan.jit import BuildError, build


def test_a_build_checks_the_names_that_it_overrides():
    with pytest.raises(BuildError, match="has no _renamed in"):
        build._private_cpp_extension(_renamed=None)
