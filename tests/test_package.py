"""The package's own namespace, which loads at its first use."""

import graphlib
from unittest import mock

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


def test_a_patched_name_outlives_the_look_up_of_another():
    with mock.patch("vppacc.get_device") as double:
        assert not hasattr(vpp, "nothing")
        assert vpp.get_device is double


def test_a_programs_own_exit_handler_may_finish_its_work():
    program = """
import atexit, time, vppacc
atexit.register(lambda: (acc.close(), print(all(call.result() is None for call in calls))))
class Slow(vppacc.VPP_ACC):
    kernel = staticmethod(time.sleep)
acc = Slow(ncu=1)
calls = [acc.submit(0.02) for _ in range(5)]
"""
    assert printed(program) == ["True"]


def test_a_fork_in_the_middle_of_the_load_leaves_the_child_whole():
    program = """
import os, signal, sys, threading, time, vppacc
threading.Thread(target=lambda: vppacc.Kernel).start()
while "vppacc._api" not in sys.modules:
    time.sleep(0.001)
if not os.fork():
    signal.alarm(20)
    os._exit(0 if vppacc.Kernel else 1)
print(os.wait()[1])
"""
    assert printed(program) == ["0"]


def test_no_module_is_in_an_import_cycle():
    """`lint-imports` compares siblings only, so it misses a module that imports its own package."""
    graph = pytest.importorskip("grimp").build_graph("vppacc", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # raises CycleError
    assert order.index("vppacc._memory.device") < order.index("vppacc._api")
