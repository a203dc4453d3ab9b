#!/bin/sh
# Makes .venv-verl, with verl and SkyRL. PIP_FIND_LINKS may name a folder or page with torch's CPU wheel.
set -eu
cd "$(dirname "$0")/../../.."

if [ -n "${PIP_FIND_LINKS:-}" ]; then
    set -- --find-links "$PIP_FIND_LINKS"
else
    set -- --torch-backend cpu
fi
.venv/bin/uv venv --quiet --allow-existing --python .venv/bin/python .venv-verl
.venv/bin/uv pip install --quiet --python .venv-verl/bin/python "$@" \
    --requirements tests/full/trainers/requirements-verl.txt --editable .
