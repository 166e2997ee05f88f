#!/usr/bin/env bash
# Packs what the tests and the benchmark need on a GPU machine that has neither Rust nor a network: the wheel,
# the last release, and CRIU with its libraries. Run it as `make kit`.
set -euo pipefail
criu=$(PATH=$PWD/.ci/tools/bin:$PATH command -v "${GPUCKPT_CRIU:-criu}") || {
    echo "CRIU 4 is missing; run deploy/build-criu.sh .ci/tools/bin" >&2
    exit 1
}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
kit=$work/gpuckpt-kit

.venv/bin/pip install --quiet --no-compile --target "$kit/site" dist/gpuckpt-*.whl
install -D -s -t "$kit/last-release" target/released/release/{gpuckpt,libgpuckpt.so}
install -D -s -t "$kit/criu" "$criu"
install -D -s -t "$kit/bin" "$(dirname "$criu")/cuda_plugin.so"
# glibc stays the machine's own.
ldd "$criu" | awk '$2 == "=>" && $1 != "libc.so.6" { print $3 }' | xargs install -t "$kit/criu"

cat >"$kit/bin/criu" <<'WRAPPER'
#!/bin/sh
real=${0%/*}/../criu
LD_LIBRARY_PATH=$real${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} exec "$real/criu" "$@"
WRAPPER
chmod +x "$kit/bin/criu"

cat >"$kit/env.sh" <<'VARIABLES'
# Source this from bash.
GPUCKPT_KIT=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
export INSTALLED_IN=$GPUCKPT_KIT/site LAST_RELEASE=$GPUCKPT_KIT/last-release
export PATH=$GPUCKPT_KIT/bin:$INSTALLED_IN/bin:$PATH
unset GPUCKPT_KIT
VARIABLES

XZ_OPT=-T0 tar --owner=0 --group=0 -C "$work" -caf dist/gpuckpt-kit.tar.xz gpuckpt-kit
