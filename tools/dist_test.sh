#!/usr/bin/env bash
# Usage: dist_test.sh CONFIG CHECKPOINT PROCESSES [test.py's flags]
exec "$(dirname "$0")/torchrun.sh" "${3:?usage: $0 CONFIG CHECKPOINT PROCESSES [flags]}" test.py "$1" "$2" "${@:4}"
