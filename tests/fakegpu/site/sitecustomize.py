"""With this folder on PYTHONPATH, a process and all its descendants get the stand-in."""

from tests.fakegpu.child import install_when_cupy_is_imported

install_when_cupy_is_imported()
