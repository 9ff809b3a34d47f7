import os
import sysconfig

import pytest

pytest.register_assert_rewrite("support")
os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
