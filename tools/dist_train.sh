#!/usr/bin/env bash
# Usage: dist_train.sh CONFIG PROCESSES [train.py's flags]
# On several nodes, set NNODES, NODE_RANK, MASTER_ADDR and PORT on each.
exec "$(dirname "$0")/torchrun.sh" "${2:?usage: $0 CONFIG PROCESSES [flags]}" train.py "$1" "${@:3}"
