"""Has verl check a launch before Ray starts. verl loads this module, from its `verl.plugins` entry points.

Nothing else of ours runs before the models are loaded, and under `fully_async_main` nothing else may run
at all.
"""

import logging
from typing import Any


def _install() -> None:
    from verl.utils import device

    from rollgym.trainers.verl.launch import check_launch
    from rollgym.trainers.verl.wrapping import around

    # Each of verl's entry points hands its configuration to this function first.
    @around(device, "auto_set_device")
    def check_first(auto_set_device: Any, config: Any) -> None:
        if hasattr(config, "actor_rollout_ref"):
            check_launch(config)
        auto_set_device(config)


try:
    _install()
except Exception as error:  # which verl would log at debug level only
    logging.getLogger(__name__).warning(
        "rollgym cannot check launches of this version of verl before they start: %r", error
    )
