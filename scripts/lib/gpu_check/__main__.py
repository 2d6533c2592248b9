"""Checks Muster on this machine's GPU, in stages. Each builds what it lacks."""

import argparse
import os
import signal
import sys
from pathlib import Path

from gpu_check import machine
from gpu_check.report import Report, Status
from gpu_check.runner import Runner
from gpu_check.stages import ROOT, all_stages, build

#: With the time that ending its processes can take, a stage stays under eight minutes.
DEFAULT_LIMIT_SECONDS = 460


def parse_arguments(build_folder: Path) -> argparse.Namespace:
    stages = all_stages(build_folder, rehearse=False)
    purposes = {stage.name: stage.purpose for stage in stages}
    parser = argparse.ArgumentParser(
        prog="scripts/gpu-check",
        description=__doc__,
        epilog="stages:\n" + "\n".join(f"  {name:12}{text}" for name, text in purposes.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="by default all but published")
    parser.add_argument(
        "--output",
        type=Path,
        default=build_folder / "check",
        metavar="DIR",
        help="for the report and the logs (default: %(default)s)",
    )
    parser.add_argument(
        "--limit",
        type=int,
        default=DEFAULT_LIMIT_SECONDS,
        metavar="SECONDS",
        help="for each stage (default: %(default)s)",
    )
    parser.add_argument(
        "--rehearse", action="store_true", help="use CPUs and the mock device, and no GPU"
    )
    parser.add_argument(
        "--prebuilt", action="store_true", help="build nothing: the programs came from elsewhere"
    )
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.stages) - set(purposes):
        parser.error(f"there is no stage {min(unknown)}; choose from {', '.join(purposes)}")
    if arguments.limit < 1:
        parser.error(f"--limit is {arguments.limit}; it must be 1 or more")
    if not arguments.rehearse and not machine.gpus():
        parser.error("nvidia-smi lists no GPU; --rehearse and scripts/cuda-check need none")
    usual = [stage.name for stage in stages if not stage.is_optional]
    if arguments.prebuilt:
        if "build" in arguments.stages:
            parser.error("--prebuilt builds nothing; leave it out, or the stage build")
        usual.remove("build")
    arguments.stages = list(dict.fromkeys(arguments.stages or usual))
    arguments.output = arguments.output.resolve()
    try:
        arguments.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make {arguments.output}: {error.strerror}; choose another --output")
    return arguments


def main() -> int:
    build_folder = Path(os.environ["MUSTER_BUILD_DIR"])
    arguments = parse_arguments(build_folder)
    # Without it, NCCL's errors do not give their cause.
    os.environ.setdefault("NCCL_DEBUG", "WARN")
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)

    stages = all_stages(build_folder, arguments.rehearse)
    report = Report(arguments.output, stages, machine.describe(ROOT), arguments.rehearse)
    progress = {each.stage.name: each for each in report.progress}
    runner = Runner(report, arguments.limit, None if arguments.prebuilt else build)
    try:
        for name in arguments.stages:
            runner.run(progress[name])
    except KeyboardInterrupt:
        print("Interrupted.")

    print(f"\n{report.summary()}\n\nThe report is {report.file}, and the logs are beside it.")
    left = [name for name in arguments.stages if progress[name].status is not Status.PASSED]
    if left:
        print(f"These stages have not passed: {' '.join(left)}")
    return 1 if left else 0


if __name__ == "__main__":
    sys.exit(main())
