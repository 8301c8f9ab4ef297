"""Lets verl's trainer run on a CPU. Every process loads it, through VERL_USE_EXTERNAL_MODULES.

It uses verl's registries, and replaces none of verl's functions. Some of verl's modules read the
device's name when they are imported, so the platform is set before the other imports.
"""

import os

import torch
from verl.plugin.platform import set_platform
from verl.plugin.platform.platform_cuda import PlatformCUDA

SAMPLER = "tests.installed.verl_cpu.sampler"


class Device:
    """`torch.cpu`, with the functions that verl expects of an accelerator."""

    get_rng_state = staticmethod(torch.get_rng_state)
    set_rng_state = staticmethod(torch.set_rng_state)

    def mem_get_info(self, *_):
        return 0, 0

    def get_device_name(self, *_):
        return "CPU"

    def __getattr__(self, name):
        return getattr(torch.cpu, name, lambda *_, **__: 0)


class Platform(PlatformCUDA):
    """It keeps CUDA's name for Ray's resource, so the tests declare a GPU that does not exist."""

    device_name = vendor_name = "cpu"

    @property
    def device_module(self):
        return Device()

    def current_device(self):
        return "cpu"

    def communication_backend_name(self):
        return "gloo"

    def set_allocator_settings(self, settings):
        pass


def register_engine():
    from verl.workers.engine import EngineRegistry
    from verl.workers.engine.fsdp import FSDPEngineWithLMHead

    @EngineRegistry.register(model_type="language_model", backend="fsdp2", device="cpu")
    class Engine(FSDPEngineWithLMHead):
        def _build_fsdp_module(self, module):
            if not self.engine_config.forward_only:
                return super()._build_fsdp_module(module)
            # FSDP would offload the reference model to pinned memory, which needs an accelerator.
            self._autocast_dtype = torch.float32
            return module


def register_sampler():
    from verl.utils.import_utils import load_class_from_fqn
    from verl.workers.rollout import base, replica

    # Under SGLang's name, so that the example scripts run as they are.
    replica.RolloutReplicaRegistry.register("sglang", lambda: load_class_from_fqn(f"{SAMPLER}.Replica"))
    base._ROLLOUT_REGISTRY["sglang", "async"] = f"{SAMPLER}.Adapter"


set_platform(Platform())
if "WG_PREFIX" in os.environ:  # a training worker
    # verl would name the CPU's back end twice, but keeps a group that exists.
    torch.distributed.init_process_group("gloo")
    register_engine()
register_sampler()
