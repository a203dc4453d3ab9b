#!/bin/sh
# Starts one service of docker-compose.yml with its keys. `make cluster` runs the same lines.
#
#   start.sh keys | redis | gateway | sglang | cpu-engine [FLAG...]
set -eu
keys=${KEYS_FOLDER:-/keys}

# A key in the environment wins; else the one from the last start stays; else a new one is made.
make_key() {
  key=$(printenv "$1" || true)
  [ -n "$key" ] || [ ! -s "$keys/$1" ] || return 0
  [ -n "$key" ] || key=$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')
  case $key in
    '' | *[!A-Za-z0-9._~-]*)
      echo "$1 may hold only letters, digits and . _ ~ -. Change it, or unset it to have one made." >&2
      exit 1 ;;
  esac
  printf '%s\n' "$key" >"$keys/$1.new"
  mv "$keys/$1.new" "$keys/$1"
}

read_keys() {
  for name; do
    key=$(cat "$keys/$name")
    export "$name=$key"
  done
}

service=${1:-}
[ $# -eq 0 ] || shift
case $service in
  keys)
    for name in GATEWAY_ADMIN_KEY ENGINE_API_KEY ENGINE_ADMIN_API_KEY REDIS_PASSWORD; do make_key $name; done ;;
  redis)
    read_keys REDIS_PASSWORD
    # On standard input, the password stays out of the process list.
    exec redis-server "$(dirname "$0")/redis.conf" "$@" - <<END
requirepass $REDIS_PASSWORD
END
    ;;
  gateway)
    read_keys GATEWAY_ADMIN_KEY ENGINE_API_KEY REDIS_PASSWORD
    export GATEWAY_ENGINE_API_KEY="$ENGINE_API_KEY" GATEWAY_REDIS="redis://:$REDIS_PASSWORD@$REDIS_ADDRESS"
    exec rollout-gateway serve "$@" ;;
  sglang)
    read_keys ENGINE_API_KEY ENGINE_ADMIN_API_KEY
    # SGLang asks for 65,535 open files, and where the host allows fewer it stays at the soft limit, often 1,024.
    ulimit -Sn "$(ulimit -Hn)"
    exec python3 -m sglang.launch_server --incremental-streaming-output \
      --api-key="$ENGINE_API_KEY" --admin-api-key="$ENGINE_ADMIN_API_KEY" "$@" ;;
  cpu-engine)
    read_keys ENGINE_API_KEY ENGINE_ADMIN_API_KEY
    exec rollout-gateway engine "$@" ;;
  *)
    echo "Usage: $0 keys | redis | gateway | sglang | cpu-engine [FLAG...]" >&2
    exit 2 ;;
esac
