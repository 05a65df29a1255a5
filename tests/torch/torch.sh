#!/bin/sh
# Runs the tests that need PyTorch, with the interpreter that TORCH_PYTHON names. Without a GPU they
# run on a stand-in for CUDA, and those that need kernels are skipped. Skipped without PyTorch.
here=$(cd "$(dirname "$0")" && pwd)
python=${TORCH_PYTHON:-python3}
export BUILD_DIR="${BUILD_DIR:-$PWD}" PYTHONPATH="$here/../../python" PYTHONDONTWRITEBYTECODE=1
export DEVPOOL_CACHE_DIR="${DEVPOOL_CACHE_DIR:-$BUILD_DIR/tests/torch/cache}"

"$python" -c '
import pytest, torch
raise SystemExit(1 if not torch.version.cuda else 0 if torch.cuda.is_available() else 2)' 2>/dev/null
case $? in
0) ;;
2)
    export TEST_STAND_IN=1 LD_PRELOAD="$BUILD_DIR/tests/torch/.libs/libcuda.so.1"
    # Its pages are file descriptors.
    # shellcheck disable=SC3045
    ulimit -n "$(ulimit -Hn)"
    ;;
*) exit 77 ;;
esac
[ $# -gt 0 ] || set -- "$here" --ignore "$here/test_boot.py"
exec "$python" -m pytest -q "$@"
