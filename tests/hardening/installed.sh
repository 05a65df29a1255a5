#!/bin/sh
# Usage: installed.sh SOURCE_DIR PREFIX LIBDIR PKGCONFIGDIR
# Builds the C examples against an installed devpool, with pkg-config and with CMake.
# `make installcheck` runs this, and so `make distcheck` does on a fresh prefix.
# shellcheck disable=SC2046 # pkg-config's output is meant to be split
set -eu
examples=$(cd "$1/examples" && pwd) prefix=$2 libdir=$3
export PKG_CONFIG_PATH="$4"
unset MAKEFLAGS MFLAGS MAKELEVEL
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

run_examples() {
    test "$("$1/custom_context")" = "the child wrote 42"
    "$1/quickstart" sim:0 | grep -qx "80 MiB live, 80 MiB reserved"
    echo "PASS: the examples, built with $1"
}

mkdir pkg-config static
for source in "$examples"/*.c; do
    name=$(basename "$source" .c)
    ${CC:-cc} "$source" -o "pkg-config/$name" $(pkg-config --cflags --libs devpool) \
        -Wl,-rpath,"$libdir"
    if [ -f "$libdir/libdevpool.a" ]; then
        ${CC:-cc} "$source" -o "static/$name" \
            $(pkg-config --static --cflags --libs devpool | sed 's/-ldevpool/-l:libdevpool.a/')
    fi
done
run_examples pkg-config
[ ! -f "$libdir/libdevpool.a" ] || run_examples static

if ! command -v cmake >/dev/null; then
    echo "SKIP: there is no cmake"
    exit 0
fi
cat >CMakeLists.txt <<'END'
cmake_minimum_required(VERSION 3.10)
project(examples C)
find_package(devpool 99 QUIET)
if(devpool_FOUND)
    message(FATAL_ERROR "a request for a later release was served")
endif()
find_package(devpool 0.1 REQUIRED)
file(GLOB sources "${EXAMPLES}/*.c")
foreach(source ${sources})
    get_filename_component(name "${source}" NAME_WE)
    add_executable(${name} "${source}")
    target_link_libraries(${name} PRIVATE devpool::devpool)
endforeach()
END
cmake -S . -B cmake -DCMAKE_PREFIX_PATH="$prefix" -DEXAMPLES="$examples" >log || { cat log; exit 1; }
cmake --build cmake >log || { cat log; exit 1; }
run_examples cmake
