"""Ending a run that an exception has left behind."""

import contextlib

import vppacc as vpp


def end_run(acc: vpp.VPP_ACC) -> None:
    """Cancel the run and wait for it, so that the accelerator can be used again."""
    acc.cancel()
    with contextlib.suppress(Exception):  # it must not hide the exception that is on its way
        acc.join()
