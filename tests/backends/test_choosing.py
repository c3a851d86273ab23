"""Choosing a device: by argument, by environment, and automatically."""

import pytest

import vppacc as vpp
from tests.runtime.kit import Caller
from tests.support import HAS_CUPY, run_python

CHOOSE_THRICE = """
import sys, warnings
import vppacc as vpp
from vppacc._backends import discovery

discovery.has_nvidia_driver = lambda: {driver}

class Saboteur:
    def find_spec(self, name, path=None, target=None):
        if name == "cupy":
            raise {error}

sys.meta_path.insert(0, Saboteur())
warnings.simplefilter("always")
print(vpp.get_device("auto"), vpp.get_device("auto"), vpp.get_device(), *vpp.devices())
try:
    vpp.get_device("cuda")
except vpp.DeviceError as error:
    print(error)
"""
MISSING = "ModuleNotFoundError('No module named cupy', name='cupy')"
BROKEN = "OSError('libnvrtc.so.12: cannot open shared object file')"


@pytest.mark.parametrize(
    ("driver", "error", "cause"),
    [
        (True, MISSING, "CuPy is not installed"),
        (True, BROKEN, "libnvrtc.so.12"),
        (False, MISSING, "no NVIDIA driver"),
    ],
    ids=["missing", "broken", "no driver"],
)
def test_auto_without_cupy_is_the_cpu_and_warns_once_if_there_is_a_driver(driver, error, cause):
    script = CHOOSE_THRICE.format(driver=driver, error=error)
    child = run_python("-c", script, stand_in=False, env={"VPPACC_DEVICE": ""})
    chosen, refusal = child.stdout.splitlines()
    assert chosen == "cpu cpu cpu cpu emu:0"
    for text in (cause, "cuda12 or cuda13"):
        assert text in refusal
        assert child.stderr.count(text) == driver


def test_work_on_the_cpu_imports_no_cupy():
    script = """
import sys, threading
import vppacc as vpp
from vppacc._memory.device import _devices
print(len(_devices), threading.active_count())
from tests.runtime.kit import Caller
for device in ("cpu", "emu"):
    with Caller(device) as acc:
        print(acc.submit(abs, -1).result())
print([name for name in sys.modules if name.startswith("cupy")])
"""
    assert run_python("-c", script).stdout.split() == ["0", "1", "1", "1", "[]"]


@pytest.mark.skipif(not HAS_CUPY, reason="needs CuPy")
class TestWithAGpu:
    def test_auto_is_the_first_gpu(self):
        first = vpp.get_device("cuda")
        assert vpp.get_device("auto") is first is vpp.get_device("cuda:0") is vpp.devices()[0]

    def test_a_gpu_that_is_not_there_is_named(self):
        with pytest.raises(vpp.DeviceError, match="cuda:99"):
            Caller("cuda:99")


def test_the_environment_is_only_the_default(monkeypatch):
    monkeypatch.setenv("VPPACC_DEVICE", "emu:1")
    with Caller() as default, Caller("cpu") as named:
        assert (default.device.name, named.device.name) == ("emu:1", "cpu")
    assert vpp.get_device() is default.device


def test_a_bad_name_in_the_environment_is_refused(monkeypatch):
    monkeypatch.setenv("VPPACC_DEVICE", "gpu")
    with pytest.raises(ValueError, match="'gpu'"):
        Caller()


def test_each_device_is_one_object(device):
    opened = vpp.get_device(device)
    assert opened is vpp.get_device(opened) is vpp.get_device(opened.name)
    assert opened in vpp.devices()
    assert opened is not vpp.get_device("emu:1")
    for spec in (opened, [opened], [device]):
        with Caller(spec) as acc:
            assert acc.device is opened


@pytest.mark.parametrize(
    "spec", ["gpu", "", "CPU", "cpu:1", "cuda:", "cuda:-1", "emu:x", "emu:0\n1"]
)
def test_a_bad_name_is_refused_with_the_good_ones(spec):
    for choose in (vpp.get_device, Caller):
        with pytest.raises(ValueError, match="auto, cpu, emu"):
            choose(spec)


@pytest.mark.parametrize("spec", [0, 1.5, [0], b"cpu"])
def test_what_is_no_name_is_a_type_error(spec):
    with pytest.raises(TypeError, match="name or a Device"):
        Caller(spec)
