"""The libraries read these variables when they are imported, which is after this file."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Idle threads would spin on the cores that other workers need.
os.environ |= {"OMP_WAIT_POLICY": "passive", "OPENBLAS_THREAD_TIMEOUT": "4", "TVM_THREAD_POOL_SPIN_COUNT": "0"}
