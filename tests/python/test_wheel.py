"""The wheel, built from the sources and installed outside the checkout."""

import json
import os
import pickle
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from processes import BUILD, ROOT, run

ALONE = {"PYTHONPATH": None, "BUILD_DIR": None, "LD_LIBRARY_PATH": None}


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    pytest.importorskip("ensurepip")
    folder = tmp_path_factory.mktemp("a wheel") / "venv"
    run(sys.executable, "-m", "venv", folder, **ALONE)
    tools = [folder / "bin/pip", "install", "--retries=1", "hatchling", "patchelf"]
    if subprocess.run(tools, capture_output=True).returncode:
        pytest.skip("pip cannot fetch the build requirements")
    return folder


def build_wheel(venv, path, **options):
    build = ("-m", "hatchling", "build", "-t", "wheel", "-d", venv.parent)
    return run(venv / "bin/python", *build, cwd=ROOT, PATH=path, **ALONE | options)


@pytest.fixture(scope="module")
def wheel(venv):
    """The wheel that is handed out, where it can be built; or else this machine's own."""
    if shutil.which("micromamba"):
        run(ROOT / "scripts/wheel", venv.parent, CFLAGS="-O0", **ALONE | {"BUILD_DIR": BUILD})
    else:
        build_wheel(venv, f"{venv}/bin:{os.environ['PATH']}", CFLAGS="-O0")
    (made,) = venv.parent.glob("*.whl")
    run(venv / "bin/pip", "install", "--no-index", made, **ALONE)
    return made


def test_it_holds_the_package_the_headers_and_the_licences(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    sources = (path for path in (ROOT / "python/devpool").rglob("*") if path.is_file())
    wanted = {str(path.relative_to(ROOT / "python")) for path in sources if path.suffix != ".pyc"}
    wanted |= {f"devpool/_prefix/include/devpool/{h.name}" for h in ROOT.glob("include/devpool/*")}
    wanted |= {f"{name}.license" for name in names if re.search(r"bundled/.*\d$", name)}
    assert wanted - names == set()
    assert "devpool/_prefix/lib/devpool/bundled/libcsv.so.3.license" in names
    licences = (zipfile.ZipFile(wheel).read(name) for name in names if name.endswith(".license"))
    assert min(map(len, licences)) > 500


def test_it_holds_the_operator_s_files(wheel, venv):
    (folder,) = venv.glob("lib/*/site-packages/devpool/_prefix/share/devpool/deploy")
    assert os.access(folder / "slurm-task-prolog.sh", os.X_OK)


@pytest.mark.skipif(not shutil.which("micromamba"), reason="micromamba is not installed")
def test_auditwheel_confirms_manylinux_2_28_and_it_runs_on_that_glibc(wheel, venv):
    tools = BUILD / "wheel-tools"
    verdict = " ".join(run(tools / "venv/bin/auditwheel", "show", wheel)[0].split())
    assert "-manylinux_2_28_" in wheel.name
    assert int(re.search(r'platform tag: "manylinux_2_(\d+)_', verdict)[1]) <= 28

    (loader,) = tools.glob("*/sysroot/lib64/ld-2.28.so")
    (program,) = venv.glob("lib/*/site-packages/devpool/_prefix/bin/devpool")
    trace = ROOT / "examples/traces/llama_generate.csv.xz"
    old = (loader, "--inhibit-cache", "--library-path", f"{loader.parent}:{tools}/lib")
    assert json.loads(run(*old, program, "replay", trace, "--device=sim", "--json")[0])["finished"]


def test_the_command_needs_no_library_of_the_system_but_the_c_runtime(wheel, venv):
    (prefix,) = venv.glob("lib/*/site-packages/devpool/_prefix")
    for program in [prefix / "bin/devpool", *prefix.glob("lib/libdevpool*.so*")]:
        if program.name != "libdevpool.so":
            found = re.findall(r"(\S+) => (.*)", run("ldd", program, **ALONE)[0])
            outside = {name.split(".")[0] for name, path in found if str(prefix) not in path}
            assert outside - {"libgcc_s", "libstdc++"} <= {
                "libc",
                "libm",
                "libdl",
                "libpthread",
                "librt",
            }


def test_the_package_and_the_command_work_together(wheel, venv, tmp_path):
    source = """if True:
        import devpool, os, subprocess, sys
        capsule = devpool.Buffer(1000, "uint8", "sim:0").__dlpack__()
        assert devpool.get_library().startswith(sys.prefix)
        assert open("/proc/self/maps").read().count("libdevpool-preload")
        subprocess.run([sys.prefix + "/bin/devpool", "stats", str(os.getpid()), "--json"])
    """
    limited = (venv / "bin/devpool", "run", "--limit", "1G", "--", venv / "bin/python", "-c")
    out, _ = run(*limited, source, cwd=tmp_path, DEVPOOL_DIR=tmp_path, **ALONE)
    pools = {pool["device"]: pool for pool in json.loads(out)["processes"][0]["pools"]}
    assert (pools["sim:0"]["live_bytes"], pools["sim:0"]["limit_bytes"]) == (1000, 1 << 30)

    snapshot = pickle.dumps({"device_traces": [[{"action": "alloc", "addr": 16, "size": 9}]]})
    out, _ = run(venv / "bin/devpool", "convert", "-", stdin=snapshot, PATH="/none", **ALONE)
    assert ",allocate,0x10,9," in out


def test_an_extension_builds_against_it(wheel, venv, tmp_path):
    (prefix,) = venv.glob("lib/*/site-packages/devpool/_prefix")
    flags = (f"-I{prefix}/include", f"-L{prefix}/lib", "-ldevpool", "-o", tmp_path / "app")
    source = b"#include <devpool/devpool.h>\nint main(void) { return puts(devpool_version()) < 0; }"
    run("cc", "-xc", "-", *flags, stdin=source)
    assert run(tmp_path / "app", LD_LIBRARY_PATH=prefix / "lib")[0].strip() in wheel.name


def test_missing_build_tools_are_named(venv):
    messages = build_wheel(venv, "/none", status=1)[1]
    assert "apt-get install make autoconf automake libtool pkg-config gcc" in messages
    assert "Traceback" not in messages
