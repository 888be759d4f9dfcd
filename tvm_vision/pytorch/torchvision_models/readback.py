"""Reading a few numbers from the GPU without letting it run dry."""

import numpy as np
import torch


class Readback:
    """Copies to the host that start now. The GPU goes on with whatever is queued between this and `wait`."""

    def __init__(self, *values: torch.Tensor) -> None:
        self._copies = [value.detach().to("cpu", non_blocking=True) for value in values]
        self._copied = torch.cuda.current_stream(values[0].device).record_event() if values[0].is_cuda else None

    def wait(self) -> list[np.ndarray]:
        """Waits for the copies, and not for the work after them."""
        if self._copied:
            self._copied.synchronize()
        return [copy.numpy() for copy in self._copies]
