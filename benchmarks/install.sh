#!/usr/bin/env bash
# Installs weakshot outside the checkout, from a wheel and from a git URL, and runs the main job.
# Usage: benchmarks/install.sh TASK [COMMAND PREFIX...]
# TASK holds web/, base/ and test/. The prefix, if any, wraps each run but not the installs.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
task=$(cd "$1" && pwd)
shift
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

git clone --quiet "$checkout" clone
"$checkout/.venv/bin/python" -m build --outdir dist clone >build.log  # The wheel, by way of the sdist.
rm -rf clone
python3 -m venv venv
for source in "file://$(echo "$work"/dist/*.whl)" "git+file://localhost$checkout"; do
  venv/bin/pip install --quiet "weakshot[${CUDA:-cuda13}] @ $source"
  venv/bin/python -c 'import weakshot; print("Installed in", weakshot.__path__[0])'
  "$@" venv/bin/weakshot run --web "$task/web" --base "$task/base" --test "$task/test" --out run \
    --method simtrans --backbone resnet18.a1_in1k --image-size 128 --workers 2
  venv/bin/weakshot predict run/model "$task/test" --out predictions.csv
  rm -r run
  venv/bin/pip uninstall --quiet --yes weakshot
done
