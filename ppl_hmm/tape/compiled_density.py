"""Trace, differentiate, assemble and check."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from ppl_hmm.tape import interpreter
from ppl_hmm.tape.assembly import assemble, depends_on
from ppl_hmm.tape.derivatives import gradient
from ppl_hmm.tape.graph import Cells, Graph
from ppl_hmm.tape.refusal import CannotCompile
from ppl_hmm.tape.tracing import Tracer

Floats = NDArray[np.float64]
Function = Callable[[torch.Tensor], torch.Tensor | tuple[torch.Tensor, Mapping[str, torch.Tensor]]]

_CHECK_DISTANCES = (0.3, 0.01, 1.0)


class CompiledDensity:
    """A log density, its gradient and its extra outputs, which run without Python or the GIL."""

    def __init__(self, graph: Graph, log_density: Cells, extras: Mapping[str, Cells]):
        self.dimension = len(graph.inputs)
        self._shapes = {name: cells.shape for name, cells in extras.items()}
        self._extras = assemble(graph, np.concatenate([graph.inputs[:0], *map(np.ravel, extras.values())]))
        self._density = assemble(graph, np.append(log_density, gradient(graph, log_density)))

    @property
    def work(self) -> int:
        """How many elements one evaluation computes or moves."""
        return int(self._density.code[:, 1].sum())

    def new_evaluator(self) -> Callable[[Floats], tuple[float, Floats]]:
        """A function `x -> (log density, gradient)` with memory of its own. Make one for each thread."""
        program, memory, shape = self._density, self._density.new_memory(), (self.dimension,)

        def evaluate(x: Floats) -> tuple[float, Floats]:
            x = np.ascontiguousarray(x, np.float64)
            if x.shape != shape:
                raise ValueError(f"x: expected shape {shape}, got {x.shape}.")
            results = np.empty(len(program.outputs))
            interpreter.run(program.code, program.indices, program.outputs, memory, 1, x, results)
            return results.item(0), results[1:]

        return evaluate

    def extras(self, points: ArrayLike) -> dict[str, Floats]:
        """The extra outputs at points of shape (..., dimension), each as float64 of shape (..., *its own shape)."""
        points = np.ascontiguousarray(points, np.float64)
        if points.shape[-1] != self.dimension:
            raise ValueError(f"points: expected shape (..., {self.dimension}), got {points.shape}.")
        program, batch, count = self._extras, points.shape[:-1], points.size // self.dimension
        results = np.empty((count, len(program.outputs)))
        memory = program.new_memory()
        interpreter.run(program.code, program.indices, program.outputs, memory, count, points.ravel(), results.ravel())
        ends = np.cumsum([np.prod(shape) for shape in self._shapes.values()], dtype=int)
        parts = np.split(results, ends, axis=1)
        return {name: part.reshape(batch + shape) for (name, shape), part in zip(self._shapes.items(), parts)}


def compile_density(
    function: Function, example: Any, *, reference: Function | None = None, checks: int = 3
) -> CompiledDensity:
    """Compile a torch function of one float64 vector, by running it at `example` and checking it nearby.

    `function` returns a scalar log density, or that and a dict of extra tensors. Raises `CannotCompile`
    where the function must run eagerly. Its own exceptions pass through. The check is against `reference`, if given.

    >>> density = compile_density(lambda x: (-x.square().sum() / 2, {"scale": x[0].exp()}), [0.5, 0.5])
    >>> density.new_evaluator()(np.array([1.0, 2.0]))
    (-2.5, array([-1., -2.]))
    >>> density.extras(np.zeros((3, 2)))
    {'scale': array([1., 1., 1.])}
    """
    start = torch.as_tensor(example, dtype=torch.float64).detach().numpy()
    if start.ndim != 1 or not start.size:
        raise ValueError(f"example: expected a vector with at least one entry, got shape {start.shape}.")
    with torch.inference_mode(False), torch.enable_grad():
        graph, log_density, extras, single_precision = _trace(function, start)
        compiled = CompiledDensity(graph, log_density, extras)
        _check(compiled, reference or function, start, checks, tolerance=1e-3 if single_precision else 1e-7)
    return compiled


def _trace(function: Function, start: Floats) -> tuple[Graph, Cells, dict[str, Cells], bool]:
    """The graph, its outputs, and whether torch rounded to float32. The traced tensors are freed on return."""
    tracer = Tracer(torch.tensor(start, requires_grad=True))
    log_density, extras = _unpack(tracer.run(function))
    cells, extra_cells = tracer.cells(log_density), {name: tracer.cells(tensor) for name, tensor in extras.items()}
    outputs = np.concatenate([part.ravel() for part in (cells, *extra_cells.values())])
    if tracer.noise and depends_on(tracer.graph, outputs, tracer.noise[0]):
        raise tracer.noise[1]
    return tracer.graph, cells.reshape(()), extra_cells, tracer.single_precision


def _unpack(result: Any) -> tuple[torch.Tensor, Mapping[str, torch.Tensor]]:
    log_density, extras = result if isinstance(result, tuple) else (result, {})
    log_density = torch.as_tensor(log_density)
    if log_density.numel() != 1:
        raise ValueError(f"function: expected a scalar log density, got shape {tuple(log_density.shape)}. Sum it.")
    return log_density, extras


def _check(compiled: CompiledDensity, function: Function, start: Floats, checks: int, tolerance: float) -> None:
    """Compare with eager torch at scattered points. This catches what a trace cannot see, such as hidden state."""
    evaluate, random = compiled.new_evaluator(), np.random.default_rng(0)
    for distance in _CHECK_DISTANCES[:checks]:
        point = start + distance * random.standard_normal(len(start))
        x = torch.tensor(point, requires_grad=True)
        try:
            expected, extras = _unpack(function(x))
        except torch.linalg.LinAlgError:  # The point is our choice, so its singular matrix is not the user's error.
            continue
        value, slope = evaluate(point)
        _compare("log density", value, expected, tolerance)
        for name, values in compiled.extras(point).items():
            _compare(f"value of {name!r}", values, extras[name], tolerance)
        if np.isfinite(value):
            wanted = torch.zeros_like(x)
            if expected.requires_grad:
                (wanted,) = torch.autograd.grad(expected, x, materialize_grads=True)
            # Behind a constant mask torch can multiply zero by infinity, where the tape computes nothing.
            defined = wanted.isfinite()
            _compare("gradient", slope[defined.numpy()], wanted[defined], tolerance)


def _compare(what: str, found: ArrayLike, tensor: torch.Tensor, tolerance: float) -> None:
    found, expected = np.ravel(found), tensor.detach().double().numpy().ravel()
    if found.shape != expected.shape:
        raise CannotCompile(f"the shape of its {what} changes from call to call")
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1.0)
    agree = np.isclose(found, expected, rtol=tolerance, atol=tolerance * scale)
    agree |= ~np.isfinite(found) & ~np.isfinite(expected)  # -inf and NaN both mean a bad point.
    if not agree.all():
        raise CannotCompile(
            f"its compiled {what} is {found[~agree][0]:.12g} where torch gives {expected[~agree][0]:.12g}; "
            "it may keep state between calls, detach a value or define its own gradient"
        )
