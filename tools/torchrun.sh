#!/usr/bin/env bash
# Usage: torchrun.sh PROCESSES SCRIPT [flags]. PYTHON names the interpreter.
set -euo pipefail
tools=$(dirname "$0")
python=python3
if [[ -z ${VIRTUAL_ENV:-}${CONDA_PREFIX:-} && -x $tools/../.venv/bin/python ]]; then
    python=$tools/../.venv/bin/python
fi
exec "${PYTHON:-$python}" -m torch.distributed.run --nproc_per_node "$1" --nnodes "${NNODES:-1}" \
    --node_rank "${NODE_RANK:-0}" --master_addr "${MASTER_ADDR:-127.0.0.1}" --master_port "${PORT:-29500}" \
    -- "$tools/$2" "${@:3}" --launcher pytorch
