# Two replicas of a file server, behind a load balancer. From the repository's root:
#
#   endpoint=$(headlet serve up examples/service.yaml)
#   curl $endpoint                                                          # hello from replica 1, or 2
#   headlet serve update hello examples/service.yaml --env GREETING=goodbye
#   curl $endpoint
#   headlet serve down hello
name: hello

service:
  replicas: 2
  readiness_probe: /

resources:
  cpus: 0.25

envs:
  GREETING: hello

run: |
  cd "$(mktemp -d)"
  trap 'rm -r "$PWD"' EXIT
  echo "$GREETING from replica $HEADLET_REPLICA_ID" > index.html
  python3 -m http.server --bind 127.0.0.1 "$HEADLET_PORT"
