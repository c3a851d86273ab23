"""The steps, with their limits in seconds. What is most wanted of a card comes first."""

from tests.benchmarks.harness import MISSED
from tests.gpu_check import examples, nvidia_tools, pytest_steps
from tests.gpu_check.commands import Finding, by_status, python
from tests.gpu_check.schedule import Step


def shown_whole(status, output):
    return by_status(status, output)._replace(digest=output)


def judge_benchmark(status, output):
    return (
        Finding("a target is missed", output) if status == MISSED else shown_whole(status, output)
    )


def benchmark(name, limit_s, is_headline=False):
    """Each has a process of its own, since a kernel's fault ends CUDA for the whole process."""

    def batches(setting):
        argv = "-m", "tests.benchmarks", name, *["--rehearse"] * setting.rehearsal
        yield [python("the benchmark", *argv, judge=judge_benchmark)]

    return Step(name, limit_s, batches, is_headline)


def versions(setting):
    yield [python("the machine", "-m", "tests.gpu_check.versions", judge=shown_whole)]


STEPS = [
    benchmark("hdf5_frames_on_gpu", 90, is_headline=True),
    benchmark("filter_file_on_gpu", 60, is_headline=True),
    benchmark("kernels_alone", 75, is_headline=True),
    benchmark("zstd_kernels", 30, is_headline=True),
    Step("versions", 15, versions),
    Step("detector", 25, examples.detector),
    benchmark("commands_on_gpu", 40),
    Step("card_tests", 135, pytest_steps.card_tests),
    Step("memcheck", 50, nvidia_tools.memcheck),
    Step("racecheck", 75, nvidia_tools.racecheck),
    Step("ncu", 75, nvidia_tools.ncu),
    benchmark("zstd_arrays_on_gpu", 50),
    benchmark("link", 60),
    benchmark("map_arrays", 70),
    benchmark("reduce_file", 50),
    Step("examples", 45, examples.examples),
    Step("suite", 220, pytest_steps.suite),
    benchmark("against_data_loader", 60),
    benchmark("zarr_frames_on_gpu", 70),
    benchmark("npy_to_npy_on_gpu", 50),
    benchmark("filter_kernel", 30),
    benchmark("lz4_kernels", 25),
    benchmark("lz4_files_on_gpu", 75),
    benchmark("p2p_against_h2c", 60),
    benchmark("memory_cache_on_gpu", 15),
    Step("memcheck_examples", 60, nvidia_tools.memcheck_examples),
]
