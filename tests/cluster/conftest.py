import pytest

pytest.register_assert_rewrite("harness")

import harness  # noqa: E402, F401 - it refuses to run outside the namespaces
