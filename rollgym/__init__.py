"""Multi-turn environments for language models, and rollouts that are exact to the token."""

import gymnasium
import lazy_loader

from rollgym.core.secrets.hiding import hide_in_logs
from rollgym.envs.spec import BUILT_IN

__version__ = "0.2.0"
# The names are listed in __init__.pyi. Importing HTTP clients and tokenizers now would double the time.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

hide_in_logs()
for _id, _entry_point in BUILT_IN.values():
    if _id is not None:
        gymnasium.register(_id, entry_point=_entry_point)
