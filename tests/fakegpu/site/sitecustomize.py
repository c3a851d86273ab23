"""With this folder on PYTHONPATH, a process and all its descendants get the GPU stand-in.

It is installed when CuPy is first looked for, so a process that needs no GPU imports nothing more.
"""

import atexit
import os
import sys

PROBLEM_STATUS = 70


class StandIn:
    gpu = None

    def find_spec(self, name, path=None, target=None):
        if name == "cupy" and not self.gpu:
            from tests import fakegpu

            self.gpu = fakegpu.install()
            self.gpu.on_problem = self.report

    def report(self, problem):
        """Tell the test at once, since a worker may be killed and its status ignored."""
        self.gpu.problems.append(problem)
        os.write(2, f"fakegpu: {problem}\n".encode())
        with open(os.environ.get("FAKEGPU_REPORT", os.devnull), "a") as report:
            print(f"process {os.getpid()}: {problem}", file=report)

    def at_exit(self):
        if self.gpu and self.gpu.take_problems():
            sys.stdout.flush()
            os._exit(PROBLEM_STATUS)


stand_in = StandIn()
sys.meta_path.insert(0, stand_in)
atexit.register(stand_in.at_exit)  # registered first, so it runs last
