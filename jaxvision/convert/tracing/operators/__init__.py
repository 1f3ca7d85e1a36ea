"""The table of PyTorch's operators, by their names in ATen without the mark of an in-place form.

Each takes the builder and then the arguments of its schema, with the defaults filled in. It raises
`NotImplementedError` for a form that it lacks. That is refused if the error names it, and else PyTorch decomposes it.
"""

from collections.abc import Callable
from typing import Any

from jaxvision.convert.tracing.operators import arithmetic, chance, indexing, layers, reductions, shapes

OPERATORS: dict[str, Callable[..., Any]] = {
    name: function
    for kind in (arithmetic, chance, indexing, layers, reductions, shapes)
    for names, function in kind.TABLE.items()
    for name in names.split()
}
