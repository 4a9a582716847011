#!/usr/bin/env bash
# On a GPU: the cuda tests, the quickstart and the speed benchmark. The one argument is a folder for the results.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
prepare_environment dev
"$PYTHON" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' || { echo "error: torch sees no GPU" >&2; exit 2; }
out=${1:-$(mktemp -d)}
(cd "$ROOT" && "$PYTHON" -m pytest -q -m cuda)
"$PYTHON" -m redistill run --run-dir "$out/quickstart"
"$PYTHON" "$ROOT/benchmarks/speed.py" --json "$out/speed.json"
echo "Results are in $out"
