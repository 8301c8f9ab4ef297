"""Starts SGLang on a CPU, with the arguments of `sglang.launch_server`."""

import runpy

from torchvision.transforms.v2.functional import _geometry

# SGLang 1 imports this image helper, which the last torchvision that loads beside a CPU's torch lacks.
# The server's child processes import this module again, so they get it too.
vars(_geometry).setdefault("_do_native_uint8_resize_on_cpu", lambda interpolation: False)

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
