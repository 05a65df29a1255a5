#!/bin/sh
# Builds rmm.cpp against the librmm wheel of $PYTHON, and runs it. Skipped without that wheel.
set -eu
folder_of() {
    "${PYTHON:-python3}" -c "import $1; print($1.__path__[0])" 2>/dev/null
}
rmm=$(folder_of librmm) && logger=$(folder_of rapids_logger) || exit 77
here=$(dirname "$0")
# shellcheck disable=SC2086
${CXX:-c++} -std=c++20 -Wall -Wextra -Werror -Wno-deprecated-declarations \
    -I"$here/../../include" -isystem "$rmm/include" \
    -isystem "$rmm/include/rapids" -isystem "$logger/include" $CUDA_CPPFLAGS "$here/rmm.cpp" \
    -o tests/cpp/rmm -L.libs -ldevpool -L"$rmm/lib64" -lrmm -L"$logger/lib64" -lrapids_logger \
    -L"$CUDA_LIBDIR" -lcudart
LD_LIBRARY_PATH=.libs:$rmm/lib64:$logger/lib64:$CUDA_LIBDIR tests/cpp/rmm
