#!/usr/bin/env bash
# On a GPU, in under 10 minutes: the cuda tests, the quickstart and the benchmarks. A check that fails or runs out of time
# does not stop the others. The one argument is a folder for the results; results.md there is ready for the docs.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
prepare_environment dev
machine=$("$PYTHON" -c '
import sys, torch
if not torch.cuda.is_available():
    sys.exit("error: torch sees no GPU")
print(f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, torch {torch.__version__}")') || exit 2
out=${1:-$(mktemp -d)}
mkdir -p "$out"
out=$(cd "$out" && pwd)
cd "$ROOT"

results="$out/results.md"
printf '%s\n\n| check | result | seconds |\n|---|---|---|\n' "$machine" > "$results"
failed=0

# The arguments are a name, a limit in seconds, and the interpreter's arguments. The limits add up to 540.
check() {
    local name=$1 limit=$2 began=$SECONDS status=0 result
    shift 2
    echo "$name ..."
    timeout --kill-after 5 "$limit" "$PYTHON" -u "$@" > "$out/$name.log" 2>&1 || status=$?
    case $status in
        0) result=passed ;;
        124 | 137) result="ran out of time" ;;
        *) result="failed: see $name.log" ;;
    esac
    [ "$status" = 0 ] || failed=1
    echo "| $name | $result | $((SECONDS - began)) |" >> "$results"
}

check kernel 40 -m pytest -q -m cuda tests/test_kernel.py
check tests 140 -m pytest -q -m cuda -n 4 --ignore tests/test_kernel.py
check quickstart 60 -m redistill run --run-dir "$(mktemp -d "$out/quickstart.XXXX")"
check operators 40 benchmarks/operators.py --json "$out/operators.json"
check speed 120 benchmarks/speed.py --rounds 3 --compile false --json "$out/speed.json"
check speed-compiled 140 benchmarks/speed.py --rounds 3 --compile true --models resnet18 --stages recover --no-commands \
    --json "$out/speed-compiled.json"

# A benchmark prints each row as it is measured, so one that was cut short still leaves those.
for name in quickstart operators speed speed-compiled; do
    printf '\n### %s\n\n' "$name" >> "$results"
    grep -E '^(\||$|student accuracy)' "$out/$name.log" | cat -s >> "$results" || true
done
cat "$results"
echo "Results are in $out"
exit "$failed"
