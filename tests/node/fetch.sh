#!/usr/bin/env bash
# Gets what tests/node needs beside the tools of .ci/run, on Debian. It installs and starts no runtime here.
set -euo pipefail
cd "$(dirname "$0")/../.."
apt-get install -y -qq --no-install-recommends busybox-static e2fsprogs qemu-system-x86
rm -rf .ci/tools/node
mkdir -p .ci/tools/node
cd .ci/tools/node

apt-get download -qq apparmor containernetworking-plugins "$(apt-cache depends linux-image-amd64 | awk '/Depends/ { print $2 }')"
# Debian 13's containerd is its first with CDI.
# shellcheck disable=SC2016
mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep '/debian/$' | sed -n 1p)
file=$(curl -fsSL "${mirror}dists/trixie/main/binary-amd64/Packages.xz" | xz -d | grep -o 'pool/.*/containerd_.*')
curl -fsSLO "$mirror$file"
for package in *.deb; do dpkg -x "$package" .; done
