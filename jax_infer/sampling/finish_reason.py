"""Why a row ended."""

import enum

from pallas_kernels import rows


class FinishReason(enum.IntEnum):
    """The values of `SampleOutput.finish_reason`. An empty row reads as `LENGTH`."""

    RUNNING = rows.RUNNING
    STOP = 1
    LENGTH = 2
    ERROR = 3
