#!/usr/bin/env bash
# Builds CRIU as released, with its CUDA plugin, from Debian's copy of the source. Debian's stable package is too old
# for recent kernels. Usage: deploy/build-criu.sh FOLDER
set -euo pipefail
version=4.2.1
checksum=29ec0ee09e296479fe7048c80980e8ef1d0684d0b0204c2b101dfea19f6725b9
packages=(build-essential ca-certificates curl libcap-dev libnet1-dev libnl-3-dev libprotobuf-c-dev libprotobuf-dev
    libselinux1-dev pkg-config protobuf-c-compiler protobuf-compiler python3 uuid-dev xz-utils)

as_root=()
[ "$(id -u)" = 0 ] || as_root=(sudo)
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" apt-get install -y -qq --no-install-recommends "${packages[@]}"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
# shellcheck disable=SC2016
mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep '/debian/$' | sed -n 1p)
curl -fsSL --retry 3 -o "$work/source" "${mirror}pool/main/c/criu/criu_$version.orig.tar.xz"
echo "$checksum  $work/source" | sha256sum -c
tar -xf "$work/source" -C "$work"
make -s -C "$work/criu-$version" -j"$(nproc)" NO_GNUTLS=1 criu cuda_plugin >/dev/null
install -D -t "$1" "$work/criu-$version"/{criu/criu,plugins/cuda/cuda_plugin.so}
