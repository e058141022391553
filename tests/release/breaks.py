"""What the last release's docs show, and today's version no longer does. Empty the list after a release."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Break:
    # Words of its upgrade step in CHANGELOG.md.
    step: str
    # Bash that succeeds with the release and fails today, and the same after that step.
    released: str
    upgraded: str
    # Otherwise each version has a user of its own, so that neither finds the other's files.
    as_root: bool = False


POLICY = """printf '#!/bin/sh\\ngrep -Eq "%s"' '{}' > policy; chmod +x policy; export HEADLET_POLICY=$PWD/policy
headlet hold $(headlet submit --after $(headlet submit -- sleep 300) -- true)"""
MOUNT = "echo '{{file_mounts: {{~/mounted: pool.yaml}}, run: {}}}' > mount.yaml; headlet run mount.yaml; "
BUCKET = """mkdir -p old; printf '#!/bin/sh\\necho rclone v{}' > old/rclone
cp old/rclone old/fusermount3; chmod +x old/*
echo "{{file_mounts: {{out: {{source: 's3://b'}}}}, run: pwd}}" > bucket.yaml
PATH=$PWD/old:$PATH headlet submit bucket.yaml"""
ONE_CARD = """echo 'int nvmlInit_v2() { return 0; } int nvmlShutdown() { return 0; }
int nvmlSystemGetDriverVersion(char *text) { return *text = 0; }
int nvmlDeviceGetUUID(void *card, char *text) { return *text = 0; }
int nvmlDeviceGetCount_v2(int *count) { *count = 1; return 0; } int nvmlDeviceGetHandleByIndex_v2() { return 0; }' |
cc -shared -fPIC -xc -o libnvidia-ml.so.1 -; export LD_LIBRARY_PATH=$PWD; """
ALICES_JOB = """HEADLET_HOME=~/.local/shared headlet agent --shared >/dev/null 2>&1 &
for _ in {{1..600}}; do [ -S /run/headlet/agent.sock ] && headlet pause && break; sleep 0.1; done
HOME=~alice setpriv --reuid alice --regid alice --clear-groups headlet submit {}
"""
ROOTS_CANCEL = "headlet cancel {}; headlet status 1 | grep cancelled"
ALICES_TERMINAL = ALICES_JOB.format("--tty -c 'read line'") + "headlet resume; "
WITHOUT_ALICE = """cp /etc/passwd listed; trap 'cp listed /etc/passwd' EXIT; sed -i /^alice:/d /etc/passwd
for _ in {{1..50}}; do headlet status 1 | grep removed && break; sleep 0.1; done
headlet resume; {} timeout 15 headlet wait 1"""

BREAKS = {
    "an admin's attach": Break(
        step="An admin reads it with `headlet logs`",
        released=ALICES_TERMINAL + "echo | script -qec 'headlet attach 1' /dev/null",
        upgraded=ALICES_TERMINAL + "headlet logs 1",
        as_root=True,
    ),
    "a removed user's queue": Break(
        step="The queued jobs of a locked, expired or removed account wait",
        released=ALICES_JOB.format("-- true") + WITHOUT_ALICE.format(""),
        upgraded=ALICES_JOB.format("-- true") + WITHOUT_ALICE.format("cp listed /etc/passwd;"),
        as_root=True,
    ),
    "root's cancel --all": Break(
        step="For all users' jobs, add `--everyone`",
        released=ALICES_JOB.format("-- true") + ROOTS_CANCEL.format("--all"),
        upgraded=ALICES_JOB.format("-- true") + ROOTS_CANCEL.format("--all --everyone"),
        as_root=True,
    ),
    "an old rclone": Break(
        step="needs rclone 1.69 or later",
        released=BUCKET.format("1.60.1"),
        upgraded=BUCKET.format("1.69.0"),
    ),
    "a bare prune": Break(
        step="`headlet prune` with neither ids nor `--older-than` needs `--yes`",
        released="headlet run -- true; headlet prune",
        upgraded="headlet run -- true; headlet prune --yes",
    ),
    "one key for two jobs": Break(
        step="Give each job its own",
        released="headlet submit --key a -- echo 1; headlet submit --key a -- echo 2",
        upgraded="headlet submit --key a -- echo 1; headlet submit --key b -- echo 2",
    ),
    "a policy that rejects what it does not know": Break(
        step="`policy.probe` and `Operation::Probe` are gone",
        released=POLICY.format("jobs.launch|jobs.cancel"),
        upgraded=POLICY.format("jobs.launch|jobs.cancel|jobs.hold"),
    ),
    "an old failure in wait --all": Break(
        step="Add `--since D` to count a job every time",
        released="headlet submit -- false; headlet wait --all || ! headlet wait --all",
        upgraded="headlet submit -- false; headlet wait --all || ! headlet wait --all --since 1h",
    ),
    "a mount's files after the job": Break(
        step="A `file_mounts` destination is seen by that job alone",
        released=MOUNT.format("pwd") + "cat ~/mounted",
        upgraded=MOUNT.format("cat ~/mounted"),
    ),
    "a script's leftovers": Break(
        step="To have it ended with the script, pass `--leftovers kill`",
        released="headlet run --timeout 5s -c 'sleep 300 &'",
        upgraded="headlet run --timeout 5s --leftovers kill -c 'sleep 300 &'",
    ),
    "a comma within brackets": Break(
        step="`--each` keeps a comma that is within brackets or quotes",
        released="headlet run --each 'mark=[,]' -- true; headlet status 1.1",
        upgraded="""headlet run --each 'mark="[","]"' -- true; headlet status 1.1""",
    ),
    "an empty value": Break(
        step="`--each` refuses an empty value that has no quotes",
        released="headlet run --each flag=,-v -- true",
        upgraded="""headlet run --each 'flag="",-v' -- true""",
    ),
    "more GPUs than the driver lists": Break(
        step="in place of declaring more ids",
        released=ONE_CARD + "HEADLET_GPUS=0,1 headlet run --gpus 2 -- true",
        upgraded=ONE_CARD + "HEADLET_GPUS=0 headlet run --gpus 0.5 -- true",
    ),
    "a caller's list of AMD's cards": Break(
        step="pass the variable with `--env`",
        released="""HIP_VISIBLE_DEVICES=1 headlet run -c '[ "$HIP_VISIBLE_DEVICES" ]'""",
        upgraded="""headlet run --env HIP_VISIBLE_DEVICES=1 -c '[ "$HIP_VISIBLE_DEVICES" ]'""",
    ),
}


def upgrade(program: str) -> str:
    for each in BREAKS.values():
        program = program.replace(each.released, each.upgraded)
    return program
