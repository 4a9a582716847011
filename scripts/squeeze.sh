#!/usr/bin/env bash
# Train the teacher. Arguments go to `redistill squeeze`.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
prepare_environment ""
redistill_on_all_gpus squeeze "$@"
