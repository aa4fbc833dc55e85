#!/usr/bin/env bash
# Usage: pytest.sh PYTHON [ARGUMENT...]. Runs the Python tests in a few processes.
set -euo pipefail
# The processes share the cores, so waiting threads must not spin.
export OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1
exec "$1" -m pytest -q -n auto --maxprocesses 4 "${@:2}"
