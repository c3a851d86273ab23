"""The package's own namespace, which loads at its first use."""

import pytest

import vppacc as vpp
from tests.support import run_python


def printed(program):
    return run_python("-c", program, stand_in=False).stdout.split()


def test_the_first_use_of_any_name_loads_them_all():
    program = "import vppacc; vppacc.Error; print(set(vppacc.__all__) - set(vars(vppacc)))"
    assert printed(program) == ["set()"]


def test_a_star_import_leaves_the_built_in_input():
    program = "from vppacc import *; print(VPP_ACC.__name__, type(input).__name__)"
    assert printed(program) == ["VPP_ACC", "builtin_function_or_method"]


def test_names_are_listed_and_a_wrong_one_is_refused():
    assert {"VPP_ACC", "input", "trace"} <= set(dir(vpp))
    with pytest.raises(AttributeError, match="VPPACC"):
        _ = vpp.VPPACC


def test_the_command_sets_numpy_up_before_it_is_imported():
    program = """
import gc, os, sys
from vppacc._cli import main
os.environ.pop("OPENBLAS_NUM_THREADS", None)
main(["devices", "--device", "cpu"])
print(os.environ["OPENBLAS_NUM_THREADS"], gc.isenabled())
"""
    assert printed(program)[-2:] == ["1", "True"]
