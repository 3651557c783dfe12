#!/usr/bin/env bash
# Build .venv from requirements.lock. Gets uv if it is missing. PYTHON names the interpreter to use.
# `setup.sh cuda` adds the CUDA packages to that .venv, at the versions of infra/requirements.lock.
set -euo pipefail
cd "$(dirname "$0")/.."

fail() {
    echo "setup: $*" >&2
    exit 1
}

is_supported() {
    "$1" -c 'import sys; sys.exit(sys.version_info[:2] not in [(3, 12), (3, 13)])' 2>/dev/null
}

find_python() {
    local candidate pyenv="${PYENV_ROOT:-${HOME:-}/.pyenv}/versions"
    # pyenv's shims hide the versions that are not selected, so its folders are searched too.
    for candidate in python3.12 "$pyenv"/3.12*/bin/python python3.13 "$pyenv"/3.13*/bin/python python3; do
        if is_supported "$candidate"; then
            "$candidate" -c 'import sys; print(sys.executable)'
            return
        fi
    done
}

if [ -n "${PYTHON:-}" ]; then
    is_supported "$PYTHON" || fail "PYTHON=$PYTHON is not Python 3.12 or 3.13."
fi
python=${PYTHON:-$(find_python)}

PATH="$PATH:$PWD/.tools/bin"
if ! uv --version >/dev/null 2>&1; then
    echo "Installing uv into .tools"
    rm -rf .tools
    { "${python:-python3}" -m venv .tools && .tools/bin/pip install --quiet uv; } ||
        fail "could not install uv. Install it yourself (https://docs.astral.sh/uv/), then run 'make setup' again."
    PATH="$PWD/.tools/bin:$PATH"
fi

if [ "${1:-}" = cuda ]; then
    [ "$(uname -s)" = Linux ] || fail "the CUDA packages exist only for Linux. Run 'make setup GPU=0'."
    driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | head -n 1) || true
    if [[ $driver =~ ^([0-9]+)\. ]] && ((BASH_REMATCH[1] < 580)); then
        echo "setup: warning: CUDA 13 needs NVIDIA's driver 580 or later. Upgrade from $driver before you train." >&2
    fi
    echo "Installing the locked CUDA packages into .venv (4 GB). GPU=0 does without them."
    uv pip install --quiet --python .venv/bin/python --constraint infra/requirements.lock --editable '.[gpu]'
    exit
fi

if ! is_supported .venv/bin/python; then
    # With no interpreter found, uv downloads one.
    uv venv --quiet --clear --python "${python:-3.12}" .venv ||
        fail "Python 3.12 or 3.13 is needed. Install one, then run 'make setup PYTHON=/path/to/python3.12'."
fi

echo "Installing the locked dependencies into .venv (3 GB), and compiling them. This takes a minute or two."
uv pip install --quiet --python .venv/bin/python --compile-bytecode --requirement requirements.lock --editable .
.venv/bin/python -m compileall -q marin data_browser experiments
