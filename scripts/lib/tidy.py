"""Runs clang-tidy on everything that the build compiles, skipping what has passed unchanged."""

import argparse
import hashlib
import json
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CONFIG = ROOT / ".clang-tidy"


@dataclass(frozen=True)
class Unit:
    """One run of the compiler."""

    source: Path
    flags: list[str]
    #: The project's files that it reads.
    inputs: list[Path]


def output_of(*command: str | Path) -> str:
    return subprocess.run(
        command, input="", stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True
    ).stdout


def standard_library_flags(compiler: str) -> list[str]:
    """Points clang at the compiler's own C++ and C headers, but not at its intrinsics."""
    listing = output_of(compiler, "-xc++", "-E", "-v", "-")
    folders = listing.split("<...> search starts here:")[1].split("End of search list")[0]
    flags = ["-nostdlibinc"]
    for folder in (Path(line.strip()).resolve() for line in folders.strip().splitlines()):
        if "c++" in folder.parts:
            flags += ["-isystem", str(folder)]
        elif "gcc" not in folder.parts:
            flags += ["-idirafter", str(folder)]
    return flags


def portable_flags(command: str) -> list[str]:
    """The flags that say what the code means, without GCC's warnings and precompiled header."""
    words = iter(shlex.split(command))
    flags = []
    for word in words:
        if word == "-isystem":
            flags += [word, next(words)]
        elif word.startswith(("-I", "-D", "-std=")):
            flags.append(word)
    return flags


def read_units(build: Path, name: str) -> list[Unit]:
    units = []
    for entry in json.loads((build / "compile_commands.json").read_text()):
        if not Path(entry["file"]).match(name):
            continue
        words = shlex.split(entry["command"])
        target = words[words.index("-o") + 1]
        listed = output_of("ninja", "-C", build, "-t", "deps", target).splitlines()[1:]
        read = {(build / line.strip()).resolve() for line in listed if line.strip()}
        if not read:
            sys.exit(f"{target} has not been built, so what it includes is not known")
        inputs = sorted(path for path in read if path.is_relative_to(ROOT))
        if any(not path.is_relative_to(build) for path in inputs):
            units.append(Unit(Path(entry["file"]), portable_flags(entry["command"]), inputs))
    return units


def fingerprint(command: list[str], unit: Unit) -> str:
    """The same in any checkout of the same code."""
    parts = [*command, CONFIG.read_text(), *(path.read_text() for path in unit.inputs)]
    return hashlib.sha256("\0".join(parts).replace(str(ROOT), "").encode()).hexdigest()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tool", required=True)
    parser.add_argument("--compiler", required=True)
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--jobs", type=int, required=True)
    parser.add_argument("name", help="a pattern for the sources to check")
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)
    library_flags = standard_library_flags(arguments.compiler)

    def passes(unit: Unit) -> bool:
        command = [arguments.tool, "--quiet", f"--config-file={CONFIG}", str(unit.source), "--"]
        command += unit.flags + library_flags
        stamp = arguments.cache / fingerprint(command, unit)
        if not stamp.exists():
            result = subprocess.run(command, capture_output=True, text=True, check=False)
            if result.returncode != 0:
                print(result.stdout + result.stderr, flush=True)
                return False
            stamp.touch()
        return True

    with ThreadPoolExecutor(arguments.jobs) as pool:
        results = list(pool.map(passes, read_units(arguments.build.resolve(), arguments.name)))
    print(f"clang-tidy: {sum(results)} of {len(results)} translation units pass")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
