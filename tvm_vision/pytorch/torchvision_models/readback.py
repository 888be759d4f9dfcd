"""Reading a few numbers from the GPU without letting it run dry."""

from typing import Any

import torch


class Readback:
    """A copy to the host that starts now. The GPU goes on with whatever is queued between this and `tolist`."""

    def __init__(self, values: torch.Tensor) -> None:
        self._copy = values.to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream(values.device).record_event() if values.is_cuda else None

    def tolist(self) -> Any:
        """Waits for the copy, and not for the work after it."""
        if self._copied:
            self._copied.synchronize()
        return self._copy.tolist()
