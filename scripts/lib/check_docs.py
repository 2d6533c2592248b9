"""Checks that the manual's code, links and error messages are still those of the product."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SOURCE_FOLDERS = [
    "apps",
    "base",
    "core",
    "ddp",
    "fsdp",
    "launcher",
    "models",
    "offload",
    "parallel",
    "runtime",
]


def squeezed(code: str) -> str:
    return re.sub(r"\s+", "", code)


def stray_code(text: str, examples: str) -> Iterator[str]:
    """A block's paragraphs must each be in an example. So must both sides of a diff."""
    for language, block in re.findall(
        r"^```(c|cpp|diff)\n(.*?)^```", text, re.MULTILINE | re.DOTALL
    ):
        sides = [block]
        if language == "diff":
            lines = block.splitlines()
            sides = ["\n".join(x[1:] for x in lines if x[:1] != other) for other in "+-"]
        for paragraph in (part for side in sides for part in side.split("\n\n")):
            if squeezed(paragraph) not in examples:
                yield f"this is in no file of apps/examples:\n{paragraph}"


def anchors(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page: Path) -> Iterator[str]:
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield f"the link to {path}#{anchor} leads nowhere"


def unknown_messages(text: str) -> Iterator[str]:
    files = (file for folder in SOURCE_FOLDERS for file in (ROOT / folder).rglob("*.cpp"))
    # Long messages are written in parts.
    source = re.sub(r'"\s+"', "", "".join(file.read_text() for file in files))
    for message in re.findall(r'^\| "(.*?)" \|', text, re.MULTILINE):
        if any(part.strip() not in source for part in message.split("…")):
            yield f"no source has the message: {message}"


def main() -> int:
    examples = squeezed("".join(file.read_text() for file in ROOT.glob("apps/examples/*.[ch]*")))
    faults = []
    for page in [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]:
        found = [*stray_code(page.read_text(), examples), *broken_links(page)]
        if page.name == "troubleshooting.md":
            found += unknown_messages(page.read_text())
        faults += [f"{page.relative_to(ROOT)}: {fault}" for fault in found]
    print("\n".join(faults) or "The manual agrees with the sources.")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
