# Two workers that run their setup once, and then any number of jobs:
#
#   headlet pool apply examples/pool.yaml
#   headlet run --pool warm --array 1-6 -c 'echo "job $HEADLET_ARRAY_INDEX has $MODEL on worker $HEADLET_REPLICA_ID"'
#   headlet pool down warm
name: warm

pool:
  workers: 2

resources:
  cpus: 0.5

envs:
  MODEL: tiny

setup: |
  echo "downloading $MODEL"
  sleep 2
