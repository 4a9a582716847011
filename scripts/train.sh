#!/usr/bin/env bash
# Run every unfinished stage, up to a trained student. Arguments go to `redistill run`.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
prepare_environment ""
redistill_on_all_gpus run "$@"
