#!/usr/bin/env bash
# Run the tests. Arguments go to pytest, and paths in them are from the top of the clone.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
prepare_environment dev
cd "$ROOT"
unset PYTHONDONTWRITEBYTECODE  # Many tests start Python, which would compile the source each time.
OMP_NUM_THREADS=1 exec "$PYTHON" -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal "$@"
