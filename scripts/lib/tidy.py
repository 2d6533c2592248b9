"""Runs clang-tidy on everything that the build compiles, skipping what has passed unchanged."""

import argparse
import hashlib
import json
import shlex
import subprocess
import sys
import tempfile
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
    #: The header that the build precompiles for it.
    header: Path | None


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
        elif not {"gcc", "clang"} & set(folder.parts):
            flags += ["-idirafter", str(folder)]
    return flags


def portable_flags(command: str) -> list[str]:
    """The flags that say what the code means, without the warnings and the precompiled header."""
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
        if not Path(entry["file"]).match(name) or entry["file"].endswith(".c"):
            continue
        words = shlex.split(entry["command"])
        target = words[words.index("-o") + 1]
        listed = output_of("ninja", "-C", build, "-t", "deps", target).splitlines()[1:]
        read = {(build / line.strip()).resolve() for line in listed if line.strip()}
        if not read:
            sys.exit(f"{target} has not been built, so what it includes is not known")
        inputs = sorted(path for path in read if path.is_relative_to(ROOT))
        if any(not path.is_relative_to(build) for path in inputs):
            header = next((Path(word) for word in words if word.endswith("cmake_pch.hxx")), None)
            flags = portable_flags(entry["command"])
            units.append(Unit(Path(entry["file"]), flags, inputs, header))
    return units


def fingerprint(command: list[str], unit: Unit) -> str:
    """The same in any checkout of the same code."""
    parts = [*command, CONFIG.read_text(), *(path.read_text() for path in unit.inputs)]
    return hashlib.sha256("\0".join(parts).replace(str(ROOT), "").encode()).hexdigest()


def precompile(clang: Path, header: Path, units: list[Unit], flags: list[str], out: Path) -> None:
    """Parsing LibTorch and instantiating its templates is most of what a unit costs."""
    own = [unit.flags for unit in units if unit.header == header]
    # Each of them has the header's flags, and some have more.
    fewest = min(own, key=len)
    common = [word for word in fewest if not word.startswith("-D") or all(word in f for f in own)]
    mode = ["--no-default-config", "-xc++-header", "-fpch-instantiate-templates"]
    output_of(clang, *mode, *common, *flags, header, "-o", out)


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

    def command_for(unit: Unit) -> list[str]:
        command = [arguments.tool, "--quiet", f"--config-file={CONFIG}", str(unit.source), "--"]
        return command + unit.flags + library_flags

    def stamp_of(unit: Unit) -> Path:
        return Path(arguments.cache / fingerprint(command_for(unit), unit))

    units = read_units(arguments.build.resolve(), arguments.name)
    changed = [unit for unit in units if not stamp_of(unit).exists()]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(arguments.jobs) as pool:
        clang = Path(arguments.tool).with_name("clang")
        headers = {unit.header for unit in changed if unit.header}
        outputs = {header: Path(folder) / f"{i}.pch" for i, header in enumerate(headers)}
        list(pool.map(lambda h: precompile(clang, h, changed, library_flags, outputs[h]), headers))

        def passes(unit: Unit) -> bool:
            stamp = stamp_of(unit)
            extra = ["-include-pch", str(outputs[unit.header])] if unit.header else []
            result = subprocess.run(
                command_for(unit) + extra, capture_output=True, text=True, check=False
            )
            if result.returncode == 0:
                stamp.touch()
            else:
                print(result.stdout + result.stderr, flush=True)
            return result.returncode == 0

        failures = list(pool.map(passes, changed)).count(False)
    print(f"clang-tidy: {len(units) - failures} of {len(units)} translation units pass")
    return 0 if units and not failures else 1


if __name__ == "__main__":
    sys.exit(main())
