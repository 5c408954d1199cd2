import pytest
import torch

import gpu_kit
import ptx

if gpu_kit.IS_SIMULATED:
    ptx.watch()
    torch.set_num_threads(1)  # which leaves a core to ptxas
else:
    torch.backends.cudnn.allow_tf32 = False  # eager's rounding should not hide ours


@pytest.fixture(autouse=True, scope="session")
def _every_kernel_assembles_without_spills():
    yield
    complaints = ptx.complaints()
    assert not complaints, f"{len(complaints)} of {len(ptx.loaded)} kernels; {complaints[0]}"
