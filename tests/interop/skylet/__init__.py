"""Proof that `headlet skylet` can take the place of SkyPilot's skylet."""

import pytest

pytest.register_assert_rewrite("skylet.compared", "skylet.handover")
