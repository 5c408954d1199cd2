"""``torch.compile(backend="pliant")``, which finds this through the package's entry point."""

from collections.abc import Callable
from typing import Any

from torch import fx

from pliant._api import compile


def backend(graph: fx.GraphModule, example_inputs: object, **options: object) -> Callable[..., Any]:
    """Dynamo's graph is a module like any other. The options are for Inductor."""
    _ = graph.code  # Dynamo leaves `forward` to be generated on first use
    return compile(graph)
