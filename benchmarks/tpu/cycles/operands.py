"""Works out the integers that each Pallas kernel is given, such as lengths and page tables.

The function is traced, and every equation whose inputs are all known is evaluated on the host.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from benchmarks.tpu.cycles.machine import Timing

# Times a kernel, given its call and its integer operands by index.
RunKernel = Callable[[JaxprEqn, dict[int, list[int]]], Timing]
Known = list[Any]  # An array for each value that is known, and None for each that is not.


def run_kernels(function: Callable[..., Any], arguments: Sequence[Any], run: RunKernel) -> None:
    """Calls `run` for each kernel, in order. Only NumPy arguments have known values."""
    traced = jax.make_jaxpr(function)(*arguments)
    leaves = jax.tree.leaves(arguments)
    known = [leaf if isinstance(leaf, np.ndarray) else None for leaf in leaves]
    _evaluate(traced.jaxpr, [*traced.consts, *known], run)


def _evaluate(jaxpr: Jaxpr, inputs: Known, run: RunKernel) -> Known:
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs))

    def read(variable: Any) -> Any:
        return variable.val if isinstance(variable, Literal) else values.get(variable)

    for equation in jaxpr.eqns:
        given = [read(variable) for variable in equation.invars]
        primitive, parameters = equation.primitive, equation.params
        if primitive.name == "pallas_call":
            timing = run(equation, _integers(given))
            results = [_result(timing, i, out.aval) for i, out in enumerate(equation.outvars)]
        elif primitive.name == "jit":
            inner = parameters["jaxpr"]
            results = _evaluate(inner.jaxpr, [*inner.consts, *given], run)
        elif primitive.name == "shard_map":  # What is known is the same on every device.
            results = _evaluate(parameters["jaxpr"], given, run)
        elif primitive.name == "with_memory_space_constraint":
            results = given
        elif all(value is not None for value in given):
            result = primitive.bind(*given, **primitive.get_bind_params(parameters))
            results = result if primitive.multiple_results else [result]
        else:
            continue
        values.update(zip(equation.outvars, results))
    return [read(variable) for variable in jaxpr.outvars]


def _integers(given: Known) -> dict[int, list[int]]:
    arrays = {index: np.asarray(value) for index, value in enumerate(given) if value is not None}
    return {index: a.ravel().tolist() for index, a in arrays.items() if a.dtype == np.int32}


def _result(timing: Timing, index: int, shape: Any) -> Any:
    """A result that the scalar unit wrote, such as a work list for another kernel, or None."""
    if index not in timing.results:
        return None
    words = [timing.results[index].get(word, 0) for word in range(shape.size)]
    return np.array(words, np.int32).reshape(shape.shape)
