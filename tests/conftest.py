import os
import sysconfig

import pytest

pytest.register_assert_rewrite("support")
os.environ["ONNX_STRATA_CACHE_MB"] = "0"
os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
