"""Importing this calls `install()`, for configuration files that can only name modules.

In mmdetection: `custom_imports = dict(imports=["tapwise.torch.auto"])`.
"""

from tapwise.torch import install

install()
