"""The classes of `pytorch_lightning`, which is the same library under its older name."""

import lightning.pytorch  # noqa: F401
from lightning_utilities.core import rank_zero

# Its import redirects Lightning's own messages to another logger, past any level that the user has set.
_log = rank_zero.log

from pytorch_lightning import Callback  # noqa: E402
from pytorch_lightning.loggers import TensorBoardLogger  # noqa: E402

rank_zero.log = _log

__all__ = ["Callback", "TensorBoardLogger"]
