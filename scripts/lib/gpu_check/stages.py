"""What is checked, the most telling first."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gpu_check.machine import usable_cores
from gpu_check.readers import Reader, read_benchmark, read_build, read_tests

ROOT = Path(__file__).resolve().parents[3]
BUILD_SCRIPT = str(Path(__file__).with_name("build.sh"))
#: In a command, this stands for the file that gets JUnit's XML.
RESULTS = "<results>"

PROGRAMS = ("muster-programs",)
RANK_TESTS = (*PROGRAMS, "rank-tests", "oracle")
EVERYTHING = (*RANK_TESTS, "gpu-tests", "offload-tests", "job-tests")


@dataclass(frozen=True)
class Check:
    name: str
    command: Sequence[str]
    read: Reader
    #: The targets that must be built first.
    needs: Sequence[str] = ()
    variables: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Stage:
    name: str
    purpose: str
    checks: Sequence[Check]
    #: Whether it runs only if it is named.
    is_optional: bool = False


def build(targets: Sequence[str]) -> Check:
    return Check(f"Building {', '.join(targets)}", [BUILD_SCRIPT, *targets], read_build)


def all_stages(build_folder: Path, rehearse: bool) -> list[Stage]:
    """A rehearsal has the mock device for a GPU in the C++ tests, and CPU ranks in the others."""
    at_once = str(usable_cores() // 2 + 1)
    common = {
        "MUSTER_BIN_DIR": str(build_folder / "bin"),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TRANSFORMERS_VERBOSITY": "error",
    }
    if rehearse:
        common["CUDA_VISIBLE_DEVICES"] = ""
    # The tests' models are tiny, and many run at once.
    for_tests = common | {"OMP_NUM_THREADS": "1"}

    def pytest(selection: str, workers: str = at_once, file: str = "test_gpu.py") -> Check:
        command = [sys.executable, "-m", "pytest", str(ROOT / "tests/peers" / file), "-v"]
        command += ["-k", selection, "-n", workers, "-p", "no:cacheprovider"]
        command += ["--junit-xml", RESULTS, "-o", "junit_family=xunit1"]
        device = {"TEST_DEVICE": "cpu" if rehearse else "gpu"}
        return Check("Against Transformers", command, read_tests, PROGRAMS, for_tests | device)

    def ctest(needs: Sequence[str], *selection: str) -> Check:
        # A test of ranks takes three. Many at once would only wait for their turns on the GPU.
        slots = str(3 * min(int(at_once), 3))
        command = ["ctest", "--test-dir", str(build_folder), *selection, "--parallel", slots]
        # Verbose, or a test that is cut off would leave nothing in the log.
        command += ["--verbose", "--no-tests=error", "--output-junit", RESULTS]
        return Check("The device tests", command, read_tests, needs, for_tests)

    def benchmark(name: str) -> Check:
        command = [sys.executable, "-m", "benchmarks", name, "--rounds", "1"]
        command += ["--rehearse"] if rehearse else []
        return Check(f"The benchmark {name}", command, read_benchmark, PROGRAMS, common)

    device = "mock" if rehearse else "gpu"
    two_ranks = rf"^Ranks\.(Ddp|FsdpBySize)\.2/{device}$"
    offload = rf"^Ranks\.Offload\../{device}$|" + (r"^OnDevices\." if rehearse else "^Offload/gpu$")
    kernels = "^Kernels/nvrtc" if rehearse else "^Kernels/(nvrtc|gpu)"
    # Only CUDA pins memory in place, so on the mock this one would skip itself.
    gpu_only = ["-E", "PinningMakesNoSecondCopy"] if rehearse else []
    step_tests, nccl_tests = "beside_pytorch", "killed_and_resumed or mixed_precision"
    offload_tests = "offload or weights_rest or classifies"
    return [
        Stage("build", "the programs and the tests", [build(EVERYTHING)]),
        Stage(
            "step",
            "bf16 steps on one rank, beside PyTorch; Muster's kernels",
            [pytest(step_tests, workers="0"), ctest(["gpu-tests"], "-R", kernels)],
        ),
        Stage(
            "nccl",
            "two ranks; a sharded bf16 job is killed, resumed and loaded",
            [pytest(nccl_tests), ctest(RANK_TESTS, "-R", two_ranks)],
        ),
        Stage(
            "offload",
            "weights that rest in RAM or on disk",
            [
                pytest(offload_tests),
                ctest((*RANK_TESTS, "offload-tests"), "-R", offload, *gpu_only),
            ],
        ),
        Stage(
            "benchmarks",
            "training and generation, timed beside Accelerate",
            [benchmark("gpu"), benchmark("gpu-offload")],
        ),
        Stage(
            "published",
            "SmolLM2-135M-Instruct is fine-tuned through a kill, beside Accelerate",
            [pytest("smollm2", workers="0", file="test_hub.py")],
            is_optional=True,
        ),
        Stage(
            "tests",
            "all other tests of the device",
            [
                ctest(EVERYTHING, "-R", f"/{device}", "-E", f"{kernels}|{two_ranks}|{offload}"),
                pytest(f"not ({step_tests} or {nccl_tests} or {offload_tests})"),
            ],
        ),
    ]
