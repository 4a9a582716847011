#!/usr/bin/env bash
# bash scripts/gpu-check.sh [FOLDER [CHECK...]]
# Checks redistill on a GPU, the most telling checks first, and stops within 10 minutes. It installs nothing. A failure
# does not stop the other checks. FOLDER gets a log for each, and results.md, to which each call adds.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"

ALL=(quickstart best kernel tests speed speed-best speed-compiled best-graphs)
CALL_SECONDS=${CALL_SECONDS:-570}
MOST_SECONDS=360  # For one check, so that one that hangs leaves time for others.
LEAST_SECONDS=60  # With less time left, no check starts.

out=${1:-$(mktemp -d)}
checks=("${ALL[@]}")
[ $# -le 1 ] || checks=("${@:2}")
for name in "${checks[@]}"; do
    [[ " ${ALL[*]} " == *" $name "* ]] || { echo "error: there is no check $name. They are: ${ALL[*]}" >&2; exit 2; }
done

find_python
if ! has_dependencies "$PYTHON" && has_dependencies "$ROOT/.venv/bin/python"; then
    PYTHON="$ROOT/.venv/bin/python"
fi
machine=$("${PYTHON:-python3}" -c '
import torch
if torch.cuda.is_available():
    print(f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, torch {torch.__version__}")
else:
    print(f"NO GPU: torch {torch.__version__} sees none, so this only rehearses the checks on the CPU")') || exit 2
mkdir -p "$out"
out=$(cd "$out" && pwd)
cd "$ROOT"

report() {
    printf '%s\n\n' "$1" | tee -a "$out/results.md"
}

report "$machine"
missing=$("$PYTHON" scripts/has_dependencies.py) || report "Missing or too old, which may fail the checks: $missing"

failed=0
left_out=()
for name in "${checks[@]}"; do
    case $name in
        quickstart) arguments=(-m redistill run --run-dir "$(mktemp -d)") ;;
        best) arguments=(-m redistill run --run-dir "$(mktemp -d)" --set recover.method=best train.labels=hard
                         recover.iterations=300 runtime.precision=bf16) ;;
        best-graphs) arguments=(-m redistill run --run-dir "$(mktemp -d)" --set recover.method=best train.labels=hard
                                recover.iterations=300 runtime.precision=bf16 runtime.compile=true) ;;
        speed-best) arguments=(benchmarks/best.py --rounds 3) ;;
        kernel) arguments=(-m pytest -v -m cuda tests/test_kernel.py) ;;
        # Only the files that hold such tests, since others import what a GPU machine may lack.
        tests) mapfile -t files < <(grep -l 'mark\.cuda' tests/test_*.py | grep -v test_kernel.py)
               arguments=(-m pytest -v -m cuda "${files[@]}") ;;
        speed) arguments=(benchmarks/speed.py --rounds 3 --compile false --json "$out/$name.json") ;;
        speed-compiled) arguments=(benchmarks/speed.py --rounds 3 --compile true --models resnet18 --stages recover
                                   --no-commands --json "$out/$name.json") ;;
    esac
    if [ "${arguments[1]}" = pytest ] && [[ $machine == "NO GPU"* ]]; then
        report "### $name: skipped, since it needs a GPU"
        continue
    fi
    if [ "${arguments[1]}" = pytest ] && ! "$PYTHON" -c 'import hypothesis, pytest' 2>/dev/null; then
        report "### $name: skipped, since it needs pytest and hypothesis"
        continue
    fi
    began=$SECONDS status=0 limit=$((CALL_SECONDS - SECONDS))
    if [ "$limit" -lt "$LEAST_SECONDS" ]; then
        left_out+=("$name")
        continue
    fi
    timeout --kill-after 5 $((limit < MOST_SECONDS ? limit : MOST_SECONDS)) "$PYTHON" -u "${arguments[@]}" \
        >"$out/$name.log" 2>&1 || status=$?
    case $status in
        0) result=passed ;;
        124 | 137) result="ran out of time" left_out+=("$name") ;;
        *) result=failed failed=1 ;;
    esac
    report "### $name: $result ($((SECONDS - began)) s)"
    # A benchmark prints each row as it is measured, so one that was cut short still leaves those.
    rows=$(grep -E '^(\||$|student accuracy|=+ .*(passed|failed))' "$out/$name.log" | cat -s) && report "$rows"
    [ "$status" = 0 ] || report "$(tail -n 15 "$out/$name.log" | sed 's/^/    /')"
done

echo "Results are in $out"
if [ ${#left_out[@]} -gt 0 ]; then
    printf 'Not finished. To go on: bash scripts/gpu-check.sh %q %s\n' "$out" "${left_out[*]}"
    exit 1
fi
exit "$failed"
