#!/usr/bin/env bash
# Store the teacher's labels. Arguments go to `redistill relabel`.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
prepare_environment ""
redistill_on_all_gpus relabel "$@"
