"""A pytest plug-in that gives each native array an allocation of its own, so that AddressSanitizer sees its edges."""

import numpy as np

from firstlight.backends.cpu.memory import Arena


def zeros(self, shape, dtype):
    self._regions.append(np.zeros(shape, dtype))
    return self._regions[-1]


Arena.zeros = zeros
