#!/bin/sh
# Copies a build into $DESTDIR$PREFIX. Usage: tools/install.sh BUILD_FOLDER
set -eu
built=$1
case $PREFIX in \~/*) PREFIX=$HOME/${PREFIX#??} ;; esac
to=${DESTDIR:-}$PREFIX

install -D "$built/gpuckpt" "$to/bin/gpuckpt"
install -D -m 644 include/gpuckpt.h "$to/include/gpuckpt.h"
# Some have the names of NVIDIA's files, so they stay off every search path. `pip install --target`
# would also drop a folder called lib.
for file in libgpuckpt.so libcriu_confine.so dropin/cuda-checkpoint sim/libcuda.so.1 sim/libnvidia-ml.so.1 sim/nvidia-smi; do
    install -D "$built/$file" "$to/libexec/gpuckpt/$file"
done
tools/python-for-containers.sh "$to/libexec/gpuckpt/python"
mkdir -p "$to/lib/systemd/system"
unit=$(cat tools/gpuckpt-daemon.service)
printf '%s"%s/bin/gpuckpt"%s\n' "${unit%%/usr/local/bin/gpuckpt*}" "$PREFIX" "${unit#*/usr/local/bin/gpuckpt}" \
    >"$to/lib/systemd/system/gpuckpt-daemon.service"
ln -sf ../libexec/gpuckpt/libgpuckpt.so "$to/lib/"
for pair in bash:bash-completion/completions/gpuckpt zsh:zsh/site-functions/_gpuckpt \
    fish:fish/vendor_completions.d/gpuckpt.fish; do
    mkdir -p "$(dirname "$to/share/${pair#*:}")"
    "$built/gpuckpt" completions "${pair%%:*}" >"$to/share/${pair#*:}"
done
