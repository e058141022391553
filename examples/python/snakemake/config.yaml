executor: cluster-generic
jobs: 100
cluster-generic-submit-cmd: headlet submit --name {rule} --cpus {threads} --
cluster-generic-cancel-cmd: headlet cancel
cluster-generic-status-cmd: python status.py
seconds-between-status-checks: 1
