from . import _core
from ._checks import integer


def set_num_threads(count: int) -> None:
    """Sets the threads of the cpu engine, 1 to 1024, for the whole process."""
    _core.set_num_threads(integer("the thread count", count, bits=32))
