"""The plugin is never the reason that a launch fails."""

from harness import head
from harness.layout import BINARY, HOME
from harness.operator import Mode, Operator


def test_a_binary_that_cannot_run_leaves_a_working_cluster_under_skylet(cloud):
    operator = Operator(cloud, "unlucky").with_plugin(binary=HOME / "broken")
    # Its header is sound, so the fault shows only on the node.
    (operator.machine.home / "broken").write_bytes(BINARY.read_bytes()[:4096])

    with operator:
        said = operator.sky(Mode.GRPC, "launch -y -c fallback 'echo answer $((6 * 7))'")
        assert "headlet was not installed" in said
        assert "answer 42" in said
        [machine] = cloud.machines("fallback-")
        assert head.served_by(machine) == "skylet"
    cloud.discard("fallback-")
