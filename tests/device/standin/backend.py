"""Names the device, and gives it the module that torch.cuda is for CUDA."""

import contextlib

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from standin import probes

NAME = "standin"


class Module:
    """One device, which draws from the CPU's generator so that both can draw the same."""

    def is_available(self):
        return True

    def is_initialized(self):
        return True

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def set_device(self, device):
        pass

    def device(self, device):
        return contextlib.nullcontext()

    def synchronize(self, device=None):
        probes.wait("synchronize")

    def manual_seed_all(self, seed):
        pass

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


_setup_privateuseone_for_python_backend(NAME, Module())
DEVICE = torch.device(NAME, 0)
