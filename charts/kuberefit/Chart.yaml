apiVersion: v2
name: kuberefit
description: Moves weights from a sharded trainer into running inference engines
type: application
version: 0.3.0
appVersion: 0.3.0
# Native sidecars are on by default from this release.
kubeVersion: ">=1.29.0-0"
