"""Finds the calls within a kernel that Triton 3.5 and 3.6 could take for one another.

Those name a function's specialisation by its constants and its flattened arguments. So `f((a, b), (c,))` and
`f((a,), (b, c))` share the body of whichever comes first, and the other gets a wrong result. The interpreter does not.
"""

import contextlib
import itertools
from collections import Counter, defaultdict
from unittest import mock

import triton.language as tl
from triton.compiler.code_generator import CodeGenerator


def _leaves(value, path=()):
    if isinstance(value, list | tuple | tl.tuple):
        for i, item in enumerate(value):
            yield from _leaves(item, (*path, i))
    else:
        yield path, value


@contextlib.contextmanager
def confusable_functions():
    """Yield a set, and add to it each function that is called with one tuple longer and another shorter than before.

    The totals need not be equal, since for other sizes they could be. The block must compile a single kernel.
    """
    calls, found, original = defaultdict(list), set(), CodeGenerator.call_JitFunction

    def recording(generator, function, args, kwargs, *others, **options):
        leaves = list(_leaves([*args, *kwargs.values()]))
        constants = repr([(path, leaf) for path, leaf in leaves if not isinstance(leaf, tl.tensor)])
        calls[function, constants].append(Counter(path[:-1] for path, _ in leaves))
        return original(generator, function, args, kwargs, *others, **options)

    with mock.patch.object(CodeGenerator, "call_JitFunction", recording):
        yield found
    for (function, _), lengths in calls.items():
        if any(one - other and other - one for one, other in itertools.combinations(lengths, 2)):
            found.add(function.__name__)
