"""Describes a library's ABI with libabigail, and compares it with a baseline.

New functions and enumerators are allowed, and so are new members at the end of a struct that
starts with struct_size. Every other change is a break.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import xml.etree.ElementTree as ET
from collections.abc import Iterator
from pathlib import Path

DESCRIBE = [
    "abidw",
    "--exported-interfaces-only",
    "--drop-undefined-syms",
    "--no-architecture",
    "--no-comp-dir-path",
    "--no-corpus-path",
    "--no-elf-needed",
    "--no-parameter-names",
    "--no-show-locs",
    "--short-locs",
    "--type-id-style",
    "hash",
]


def make_handles_opaque(corpus: ET.Element, headers: Path) -> None:
    """libabigail's own way goes by file names, and some private headers have public ones' names."""
    text = "".join(header.read_text() for header in headers.glob("*.h"))
    public = set(re.findall(r"struct (\w+)\s*\{", text))
    for struct in corpus.findall("abi-instr/class-decl"):
        has_tag = not struct.get("is-anonymous") and not struct.get("naming-typedef-id")
        if has_tag and struct.get("name") not in public:
            del struct[:]
            struct.attrib.pop("size-in-bits", None)
            struct.set("is-declaration-only", "yes")


def drop_unreachable_types(corpus: ET.Element) -> None:
    types = {t.attrib["id"]: t for t in corpus.findall("abi-instr/*[@id]")}
    reached: set[str] = set()
    pending = corpus.findall("abi-instr/*[@elf-symbol-id]")
    while pending:
        for part in pending.pop().iter():
            for name in {part.get("type-id", ""), part.get("naming-typedef-id", "")} - reached:
                reached.add(name)
                pending += [types[name]] if name in types else []
    for unit in corpus.findall("abi-instr"):
        unit[:] = [t for t in unit if t.get("id") in reached or t.get("elf-symbol-id")]


def describe(library: Path, headers: Path) -> ET.Element:
    corpus = ET.fromstring(subprocess.check_output([*DESCRIBE, library], text=True))
    if corpus.find("abi-instr/function-decl") is None:
        sys.exit(f"{library} has no debug information: build it with -g")
    make_handles_opaque(corpus, headers)
    drop_unreachable_types(corpus)
    ET.indent(corpus)
    return corpus


def growable(corpus: ET.Element) -> Iterator[ET.Element]:
    for struct in corpus.iter("class-decl"):
        first = struct.find("data-member/var-decl")
        if first is not None and first.get("name") == "struct_size":
            yield struct


def hide_growth(baseline: ET.Element, current: ET.Element) -> None:
    """Cuts each struct back to its released size.

    A suppression file would also hide changes to the members that were there before. A member in
    the old struct's tail padding is not cut, since older callers leave those bytes undefined.
    """
    sizes = {struct.get("name"): struct.attrib["size-in-bits"] for struct in growable(baseline)}
    for struct in growable(current):
        size = sizes.get(struct.get("name"))
        if size is None or int(struct.attrib["size-in-bits"]) < int(size):
            continue
        struct.set("size-in-bits", size)
        for member in struct.findall("data-member"):
            if int(member.attrib["layout-offset-in-bits"]) >= int(size):
                struct.remove(member)


def compare(baseline: Path, current: ET.Element) -> int:
    hide_growth(ET.parse(baseline).getroot(), current)
    with tempfile.NamedTemporaryFile("w", suffix=".abi") as file:
        file.write(ET.tostring(current, encoding="unicode"))
        file.flush()
        command = ["abidiff", "--no-added-syms", "--no-default-suppression"]
        broken = subprocess.run([*command, baseline, file.name], check=False).returncode != 0
    print(f"the ABI {'breaks' if broken else 'keeps to'} {baseline.name}")
    return int(broken)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["check", "refresh"])
    parser.add_argument("library", type=Path)
    parser.add_argument("headers", type=Path)
    parser.add_argument("baseline", type=Path)
    args = parser.parse_args()
    description = describe(args.library, args.headers)
    if args.action == "check":
        return compare(args.baseline, description)
    args.baseline.write_text(ET.tostring(description, encoding="unicode") + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
