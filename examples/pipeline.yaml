# Two tasks, of which the second starts only if the first succeeds:
#
#   headlet run examples/pipeline.yaml --env EPOCHS=5
name: train-and-evaluate

---
name: train
resources:
  cpus: 1
envs:
  EPOCHS: 3
setup: echo "installing dependencies"
run: |
  for epoch in $(seq "$EPOCHS"); do
    echo "epoch $epoch of $EPOCHS"
  done

---
name: evaluate
resources:
  cpus: 1
run: echo "evaluating the last checkpoint"
