#!/bin/sh
# Lays the Python package out as pip would, for `gpuckpt cdi`. Usage: tools/python-for-containers.sh FOLDER
set -eu
to=$1
rm -rf "$to"
mkdir -p "$to/gpuckpt.dist-info"
(cd tools/python && find gpuckpt -type f -not -path '*/__pycache__/*') | while read -r file; do
    install -D -m 644 "tools/python/$file" "$to/$file"
done
version=$(sed -n 's/^version = "\(.*\)"$/\1/p' Cargo.toml)
printf 'Metadata-Version: 2.1\nName: gpuckpt\nVersion: %s\n' "$version" >"$to/gpuckpt.dist-info/METADATA"
sed -n '/^\[project.entry-points/,/^$/{s/project.entry-points.//;s/"//g;p}' pyproject.toml \
    >"$to/gpuckpt.dist-info/entry_points.txt"
