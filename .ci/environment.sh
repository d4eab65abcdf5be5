# Sourced by the scripts beside it: makes and activates a virtual environment that is removed at exit.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
environment=$(mktemp -d)
trap 'rm -rf "$environment"' EXIT
python3 -m venv "$environment"
source "$environment/bin/activate"

export WANDB_MODE=offline WANDB_ERROR_REPORTING=false
# The tests start many processes, and each would compile torch anew without a cache of bytecode.
unset PYTHONDONTWRITEBYTECODE
export PYTHONPYCACHEPREFIX="$environment/bytecode"
