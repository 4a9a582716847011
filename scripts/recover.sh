#!/usr/bin/env bash
# Make the distilled images. Arguments go to `redistill recover`.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
prepare_environment ""
redistill_on_all_gpus recover "$@"
