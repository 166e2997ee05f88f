apiVersion: v2
name: gpuckpt
description: Lets pods share GPUs and start from snapshots, with unchanged images and no privileges
type: application
version: 0.1.0
appVersion: 0.1.0
# The first release in which a device plugin can name CDI devices by default.
kubeVersion: ">=1.29.0-0"
