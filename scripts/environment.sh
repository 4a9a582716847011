# shellcheck shell=bash
# Sourced by the other scripts. It finds or makes a Python environment, and knows how to start a command in it.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
export PYTHONPATH="$ROOT/src${PYTHONPATH:+:$PYTHONPATH}"
TORCHRUN=("$ROOT/scripts/torchrun.py")

# Sets PYTHON to the active interpreter if it has everything, and otherwise to .venv, installing what is missing there.
# The argument is an extra from pyproject.toml that "everything" includes, or empty.
prepare_environment() {
    local candidate base=""
    for candidate in python python3 python3.14 python3.13 python3.12 python3.11; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            base=$candidate
            break
        fi
    done
    PYTHON=$base
    [ -n "$base" ] && "$base" "$ROOT/scripts/has_dependencies.py" ${1:+"$1"} && return

    PYTHON="$ROOT/.venv/bin/python"
    if ! "$PYTHON" -m pip --version >/dev/null 2>&1; then
        [ -n "$base" ] || { echo "error: redistill needs Python 3.11 or later on the PATH" >&2; exit 2; }
        "$base" -m venv "$ROOT/.venv"
    fi
    if ! "$PYTHON" "$ROOT/scripts/has_dependencies.py" ${1:+"$1"}; then
        echo "Installing what is missing into $ROOT/.venv" >&2
        (cd "$ROOT" && "$PYTHON" -m pip install --disable-pip-version-check --editable ".${1:+[$1]}") >&2
    fi
    export PATH="$ROOT/.venv/bin:$PATH"
}

# Lets squeeze and train leave out the GPUs that their batch is too small to feed.
fit_ranks_unless_chosen() {
    [ -n "${RANKS:-}" ] || export REDISTILL_FIT_RANKS=1
}

# Runs a redistill command, with one rank for each visible GPU. RANKS overrides the count.
redistill_on_all_gpus() {
    local ranks=${RANKS:-$("$PYTHON" -c 'import torch; print(torch.cuda.device_count())')}
    if [ "$ranks" -gt 1 ]; then
        fit_ranks_unless_chosen
        exec "$PYTHON" "${TORCHRUN[@]}" --standalone --nproc-per-node "$ranks" -m redistill "$@"
    fi
    exec "$PYTHON" -m redistill "$@"
}
