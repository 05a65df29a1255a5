"""Puts a relocatable `make install` into the wheel, as devpool/_prefix.

The sources are built afresh, unless DEVPOOL_WHEEL_FROM names a configured build directory.
"""

import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

CUDA_HEADERS = "nvidia-cuda-runtime>=13.0,<14"
BUILT = shutil.ignore_patterns(
    ".*",
    "*.o",
    "*.lo",
    "*.la",
    "__pycache__",
    "autom4te.cache",
    "build-aux",
    "config.status",
    "devpool-wheel-*",
)

# What a build needs, and the Debian package that has it.
PROGRAMS = {
    "make": "make",
    "autoreconf": "autoconf",
    "automake": "automake",
    "libtoolize": "libtool",
    "pkg-config": "pkg-config",
}
HEADERS = {
    "stdio.h": "libc6-dev",
    "zlib.h": "zlib1g-dev",
    "lzma.h": "liblzma-dev",
    "csv.h": "libcsv-dev",
    "jansson.h": "libjansson-dev",
    "elfutils/libdwfl.h": "libdw-dev",
}

# The libraries that a manylinux wheel may expect of every system.
SYSTEM_LIBRARY = re.compile(r"(lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so|ld-linux|libdevpool)")


def run(*command: str | Path, cwd: Path | None = None) -> str:
    # Neither an outer make's job server nor a job's limits concern these programs.
    env = {k: v for k, v in os.environ.items() if not k.startswith(("DEVPOOL_", "MAKEFLAGS"))}
    words = [str(word) for word in command]
    result = subprocess.run(
        words, cwd=cwd, env=env, text=True, errors="replace", capture_output=True, check=False
    )
    if result.returncode:
        sys.exit(f"{result.stdout[-4000:]}{result.stderr}\ndevpool: `{shlex.join(words)}` failed")
    return result.stdout


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CC") or ("gcc" if shutil.which("gcc") else "cc"))


def macros_of(header: str) -> str:
    """The compiler's #define lines for a header, or nothing if it is missing."""
    flags = [*shlex.split(os.environ.get("CPPFLAGS", "")), "-E", "-dM", "-xc", "-"]
    source = f"#include <{header}>".encode()
    result = subprocess.run([*compiler(), *flags], input=source, capture_output=True, check=False)
    return "" if result.returncode else result.stdout.decode(errors="replace")


def require_build_tools() -> None:
    missing = {name: package for name, package in PROGRAMS.items() if not shutil.which(name)}
    if shutil.which(compiler()[0]):
        missing |= {h: package for h, package in HEADERS.items() if not macros_of(h)}
    else:
        missing |= {"a C compiler": "gcc " + " ".join(HEADERS.values())}
    if missing:
        sys.exit(
            f"devpool is built from C sources, and this machine lacks: {', '.join(missing)}.\n"
            f"On Debian or Ubuntu: sudo apt-get install {' '.join(missing.values())}\n"
            "Or install a wheel that was built elsewhere with `pip wheel`; it needs none of them."
        )


def find_cuda() -> Path | None:
    """A folder with include/cuda.h: the toolkit's, or else that of NVIDIA's wheel."""
    nvcc = shutil.which("nvcc")
    toolkits = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    toolkits += [str(Path(nvcc).resolve().parents[1]) if nvcc else None]
    toolkits += ["/usr/local/cuda", "/opt/cuda", "/usr"]
    roots = [r for t in toolkits if t for r in (Path(t), *Path(t).glob("targets/*-linux"))]
    roots += [Path(entry, "nvidia", "cu13") for entry in sys.path]
    for root in roots:
        header = root / "include" / "cuda.h"
        text = header.read_text(errors="replace") if header.is_file() else ""
        version = re.search(r"#define CUDA_VERSION (\d+)", text)
        if version and int(version[1]) >= 12000:
            return root
    return None


def not_sources(folder: str, names: list[str]) -> set[str]:
    """What earlier builds left, and build directories and virtual environments."""
    marks = ("config.status", "pyvenv.cfg", "conda-meta")
    others = {name for name in names if any(Path(folder, name, mark).exists() for mark in marks)}
    return BUILT(folder, names) | others


def configure(root: Path, scratch: Path) -> Path:
    """Configures a copy, since autoreconf writes beside the sources."""
    cuda = find_cuda()
    if not cuda:
        sys.exit(f"devpool needs cuda.h: set CUDA_HOME, or `pip install '{CUDA_HEADERS}'`")
    source = scratch / "source"
    shutil.copytree(root, source, ignore=not_sources, symlinks=True, copy_function=shutil.copyfile)
    for folder, _, _ in os.walk(source):  # the original may be read-only
        Path(folder).chmod(0o755)
    # configure cannot take a path with blanks.
    if cuda != Path("/usr"):
        (scratch / "cuda").symlink_to(cuda)
        cuda = scratch / "cuda"
    run("autoreconf", "--install", cwd=source)
    options = ["--prefix=/usr", "--libdir=/usr/lib", "--disable-static", f"--with-cuda={cuda}"]
    run("./configure", "--disable-dependency-tracking", *options, cwd=source)
    return source


def install(build: Path, stage: Path, prefix: Path) -> None:
    """Fills `prefix` with plain files: a wheel cannot hold links."""
    for target in ("install-exec", "install-data"):
        run("make", f"-j{len(os.sched_getaffinity(0))}", target, f"DESTDIR={stage}", cwd=build)
    installed = next(stage.rglob("bin/devpool")).parents[1]
    unwanted = shutil.ignore_patterns("*.a", "*.la", "*.so.*.*", "pkgconfig", "libdevpool.so")
    shutil.copytree(installed, prefix, ignore=unwanted)
    # A linker script does the work of the link that -ldevpool looks for.
    (prefix / "lib" / "libdevpool.so").write_text("INPUT(libdevpool.so.0)\n")


def is_elf(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"


def conda_package_of(library: Path) -> dict[str, Any] | None:
    records = (json.loads(f.read_bytes()) for f in library.parents[1].glob("conda-meta/*.json"))
    return next((record for record in records if f"lib/{library.name}" in record["files"]), None)


def licence_of(library: Path) -> str:
    """The licence of a system library, and the source package that it was built from."""
    pattern = f"*/{library.resolve().name}"
    if package := conda_package_of(library.resolve()):
        source = "the conda package {name} {version} {build} ({license})".format_map(package)
        files = sorted(Path(package["extracted_package_dir"], "info/licenses").rglob("*"))
    elif shutil.which("dpkg-query") and library.resolve().is_relative_to("/usr/lib"):
        name = run("dpkg-query", "--search", pattern).split(": ")[0]
        source = run("dpkg-query", "-Wf", "${source:Package} ${source:Version}", name)
        notice = Path("/usr/share/doc", name.split(":")[0], "copyright")
        text = notice.read_text(errors="replace") if notice.is_file() else ""
        names = re.findall(r"/usr/share/common-licenses/[\w.-]*\w", text)
        files = [notice, *map(Path, sorted(set(names)))]
    elif shutil.which("rpm") and library.resolve().is_relative_to("/usr"):
        source = run("rpm", "-qf", "--queryformat", "%{SOURCERPM} (%{LICENSE})", library)
        files = [Path(line) for line in run("rpm", "-qLf", library).splitlines()]
    else:
        source, files = str(library), []
    texts = [file.read_text(errors="replace") for file in files if file.is_file()]
    if not texts:
        print(
            f"devpool: add the licence of {library} before you hand the wheel on", file=sys.stderr
        )
    return "\n\n".join([f"{library.name} is an unmodified copy from: {source}", *texts])


def bundle_libraries(prefix: Path) -> None:
    """Some of these are under the LGPL, so they stay separate files that users can replace."""
    ours = [path for path in prefix.rglob("*") if is_elf(path)]
    bundled = prefix / "lib" / "devpool" / "bundled"
    bundled.mkdir(parents=True)
    for path in ours:
        needs = re.findall(r"^\s*(\S+) => (/.*) \(0x", run("ldd", path), re.MULTILINE)
        needs = [(name, Path(found)) for name, found in needs if not SYSTEM_LIBRARY.match(name)]
        for name, found in needs:
            shutil.copyfile(found, bundled / name)
            (bundled / f"{name}.license").write_text(licence_of(found))
        folders = [prefix / "lib", *([bundled] if needs else [])]
        search = ":".join(f"$ORIGIN/{os.path.relpath(f, path.parent)}" for f in folders)
        run("strip", "--strip-debug", path)
        # Unlike RUNPATH, RPATH also serves the bundled libraries' own needs.
        run("patchelf", "--force-rpath", "--set-rpath", search, path)


def platform_tag() -> str:
    """Names the glibc that the compiler builds for, which may be older than this machine's."""
    minor = re.search(r"#define __GLIBC_MINOR__ (\d+)", macros_of("stdio.h"))
    return f"{f'manylinux_2_{minor[1]}' if minor else 'linux'}_{platform.machine()}"


class PrefixHook(BuildHookInterface):  # type: ignore[misc]
    scratch: "tempfile.TemporaryDirectory[str] | None" = None

    def dependencies(self) -> list[str]:
        return [] if os.environ.get("DEVPOOL_WHEEL_FROM") or find_cuda() else [CUDA_HEADERS]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":  # the package then uses the checkout's build directory
            return
        if platform.system() != "Linux":
            sys.exit("devpool runs on Linux only")
        self.scratch = tempfile.TemporaryDirectory(prefix="devpool-wheel-")
        scratch = Path(self.scratch.name)
        if given := os.environ.get("DEVPOOL_WHEEL_FROM"):
            build = Path(given)
        else:
            require_build_tools()
            build = configure(Path(self.root), scratch)
        install(build, scratch / "stage", scratch / "prefix")
        bundle_libraries(scratch / "prefix")
        build_data["force_include"][str(scratch / "prefix")] = "devpool/_prefix"
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{platform_tag()}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if self.scratch:
            self.scratch.cleanup()
