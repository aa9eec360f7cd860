"""PyTorch's pooling at the speed of memory: `with flagpool.enable(): ...`"""

from flagpool import functional
from flagpool._report import report
from flagpool._torch.switch import disable, enable, is_enabled

__version__ = "0.1.0"
__all__ = ["disable", "enable", "functional", "is_enabled", "report"]
