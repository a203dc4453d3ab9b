#!/bin/sh
# Runs the tests against the trainers' own classes, each in its environment.
set -eu
cd "$(dirname "$0")/../../.."

sh tests/full/trainers/install.sh
.venv/bin/python -c 'from tests.full.sglang.install import OLDEST, install; install(OLDEST)'
.venv/bin/pytest tests/full/trainers/test_trl*.py tests/full/trainers/test_push.py tests/full/trainers/test_keeper.py \
    tests/full/trainers/test_example.py
# Ray listens on every interface and asks the cloud's metadata address where it is, so it gets only
# loopback. The model is in the cache by now, and SGLang is installed.
HF_HUB_OFFLINE=1 unshare --net --map-root-user sh -c 'ip link set lo up && exec "$@"' sh \
    .venv-verl/bin/pytest tests/full/trainers/test_verl*.py tests/full/trainers/test_skyrl*.py \
    tests/full/trainers/test_push.py
