# shellcheck shell=bash
# Sourced by the other scripts.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
build_dir=$(realpath -m "${BUILD_DIR:-$root/build}")

say() {
    printf '%s: %s\n' "${0##*/}" "$*" >&2
}

# Installs those of the named Debian packages that are missing. On other systems the step that
# needs one says so.
install_packages() {
    command -v dpkg-query >/dev/null && command -v apt-get >/dev/null || return 0
    local package missing=() as_root=()
    for package; do
        dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null | grep -qx installed ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    if ((EUID != 0)); then
        if ! command -v sudo >/dev/null; then
            say "there is no sudo; as root, run: apt-get install ${missing[*]}"
            return 1
        fi
        as_root=(sudo)
    fi
    say "installing ${missing[*]}"
    # One unreachable source should not stop an install that the others can serve.
    "${as_root[@]}" apt-get update -qq >&2 || say "apt-get update failed; trying the old lists"
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq -y --no-install-recommends "${missing[@]}" >&2
}

# Installs what building and testing need, and writes ./configure if it is not there.
prepare_source() {
    install_packages gcc g++ make autoconf automake libtool pkg-config check libjemalloc-dev \
        zlib1g-dev liblzma-dev libcsv-dev libjansson-dev libdw-dev python3-pytest python3-numpy \
        python3-venv
    [[ -x $root/configure && -f $root/Makefile.in && -f $root/build-aux/ltmain.sh ]] ||
        (cd "$root" && autoreconf --install >&2)
}

# Configures $build_dir, unless it is configured and no other arguments were given.
configure_build() {
    prepare_source
    mkdir -p "$build_dir"
    local stamp=$build_dir/configure.args
    if [[ ! -f $build_dir/Makefile ]] || { (($#)) && [[ $* != "$(cat "$stamp" 2>/dev/null)" ]]; }; then
        # make does not notice that flags have changed.
        [[ ! -f $build_dir/Makefile ]] || make -s -C "$build_dir" clean >/dev/null
        rm -f "$build_dir/Makefile"
        (cd "$build_dir" && "$root/configure" "$@" >&2)
        printf '%s\n' "$*" >"$stamp"
    fi
}

run_make() {
    make -C "$build_dir" --no-print-directory -j"$(nproc)" "$@"
}
