"""The length of the common prefix of two token sequences or strings."""

import operator
from collections.abc import Iterable
from itertools import takewhile


def count_common_prefix[T](first: Iterable[T], second: Iterable[T]) -> int:
    return sum(takewhile(bool, map(operator.eq, first, second, strict=False)))
