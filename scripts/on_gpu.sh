#!/usr/bin/env bash
# Run the GPU tests, and then the GPU benchmark.
#
#     scripts/on_gpu.sh [WHEEL_DIRECTORY]
#
# It uses the environment's own Python and packages. On a machine without a network, put the wheels
# that it lacks in WHEEL_DIRECTORY; they are installed to a temporary directory. A wheel may be in
# parts, as `split -d -b SIZE NAME.whl NAME.whl.` writes them. Results go to $OUT or runs/gpu.
# A test fails if its back end is missing: GPU_BACKENDS=tensorrt,pytorch selects fewer.
set -uo pipefail
shopt -s nullglob
wheel_directory=${1:+$(realpath "$1")}
cd "$(dirname "$0")/.."
output_directory=${OUT:-runs/gpu}
mkdir -p "$output_directory"
export PYTHONPATH=$PWD PYTHONUNBUFFERED=1
if [ -n "$wheel_directory" ]; then
    site=$(mktemp -d)
    trap 'rm -r "$site"' EXIT
    for first_part in "$wheel_directory"/*.whl.00; do
        cat "${first_part%00}"[0-9][0-9] >"$site/$(basename "$first_part" .00)"
    done
    python3 -m pip install --quiet --no-index --no-deps --no-compile --target "$site" \
        "$wheel_directory"/*.whl "$site"/*.whl || exit
    PYTHONPATH+=:$site
fi
status=0
nvidia-smi | tee "$output_directory/gpu.txt"
python3 -m pytest --durations 5 tests/test_gpu.py --gpu-backends "${GPU_BACKENDS:-all}" 2>&1 |
    tee "$output_directory/tests.txt" || status=1
python3 -m benchmarks.inference.gpu_frame_to_mask 2>&1 | tee "$output_directory/benchmark.txt" || status=1
exit $status
