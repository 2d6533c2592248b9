#!/usr/bin/env bash
# Builds the given targets for scripts/gpu-check.
set -euo pipefail
source "$(dirname "$0")/../setup.sh"
options=(-DMUSTER_NCCL=ON)

# It goes on past an error, so that one broken test program leaves the others to be run.
build_targets "$@" -- -k 0
