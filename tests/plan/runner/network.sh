#!/bin/sh
# Runs the example network, which compares its own results. Skipped without nvcc or a GPU.
[ -x examples/network ] || exit 77
exec examples/network
