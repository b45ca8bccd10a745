#!/usr/bin/env bash
# Trains a step and predicts with R2Net in a user's own config, on each supported OpenMMLab stack.
#
#   [PYTHON=.venv/bin/python] tools/try_stacks.sh FOLDER [default] [onedl] [compiled]
#
# The environments are built in FOLDER and reused. `default` and `onedl` borrow PYTHON's torch, if it has
# one. `compiled` needs micromamba, and brings the CPU build of torch that conda-forge's mmcv was linked to.
set -euo pipefail

mkdir -p "${1:?usage: tools/try_stacks.sh FOLDER [default] [onedl] [compiled]}"
folder=$(cd "$1" && pwd)
shift
(($#)) || set -- default onedl compiled
root=$(cd "$(dirname "$0")/.." && pwd)
[[ -n ${PYTHON:-} || ! -x $root/.venv/bin/python ]] || PYTHON=$root/.venv/bin/python
PYTHON=${PYTHON:-python3}

site_packages() { "$1" -c "import sysconfig; print(sysconfig.get_path('platlib'))"; }

install() { "$env/bin/python" -m pip install -q --disable-pip-version-check pytest hypothesis "$@"; }

make_venv() {
    [[ -d $env ]] || "$PYTHON" -m venv "$env"
    # Links to torch alone keep PYTHON's own OpenMMLab out. They lie outside the environment, where pip
    # never uninstalls.
    mkdir -p "$folder/torch"
    find "$(site_packages "$PYTHON")" -mindepth 1 -maxdepth 1 \
        \( -name '*torch*' -o -name 'triton*' -o -name 'nvidia*' -o -name 'cuda*' \) \
        -exec ln -sfn {} "$folder/torch/" \;
    echo "$folder/torch" >"$(site_packages "$env/bin/python")/torch.pth"
}

build_default() {
    make_venv
    install -e "$root[mmdet]"
}

build_onedl() {
    make_venv
    # pip builds onedl-mmcv in isolation, without torch, and so without its ops.
    install -e "$root[tools]" onedl-mmengine onedl-mmcv onedl-mmdetection
}

build_compiled() {
    [[ -d $env ]] || micromamba create -q -y -p "$env" -c conda-forge \
        python=3.11 'mmcv=2.2.0=cpu*' torchvision 'setuptools<81' pip
    install -e "$root[tools]" mmdet==3.3.0 opencv-python-headless
    # mmdet 3.3.0 refuses mmcv 2.2.0 by its number alone.
    sed -i.bak "s/^__version__ = .*/__version__ = '2.1.0'/" "$(site_packages "$env/bin/python")/mmcv/version.py"
}

results=()
status=0
for stack; do
    [[ $(type -t "build_$stack") ]] || { echo "no such stack: $stack" >&2 && exit 2; }
    env=$folder/$stack
    # A subshell that is not part of a condition stops at its first error, and the other stacks still run.
    set +e
    (
        set -e
        "build_$stack"
        cd "$root"
        "$env/bin/python" -m pytest -q -rs tests/openmmlab/test_own_config.py
    )
    if (($? == 0)); then results+=("$stack: passed"); else results+=("$stack: FAILED") status=1; fi
    set -e
done
printf '%s\n' "${results[@]}"
exit $status
