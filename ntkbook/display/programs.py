"""Turn a traced graph into a program for `web/evaluate.js`.

A program fills numbered arrays, one step at a time. Each operand is a *view* of an array: its number,
and a shape, strides and offset as in `Tensor.as_strided`. So transposes, slices and broadcasts are all
worked out here, and cost the page no code.
"""

import json
import math
import operator
import re
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from ntkbook._engine import torch_private

MATH = "abs acos asin atan ceil cos cosh exp expm1 floor log log10 log1p log2 sign sin sinh sqrt tan tanh trunc"
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
POINTWISE = {
    **{name: f"Math.{name}(a)" for name in MATH.split()},
    **{name: f"a {sign} b" for name, sign in COMPARISONS.items()},
    "add": "a + b",
    "sub": "a - b",
    "mul": "a * b",
    "div": "a / b",
    "neg": "-a",
    "pow": "b == 2 ? a * a : a ** b",
    "reciprocal": "1 / a",
    "rsqrt": "1 / Math.sqrt(a)",
    "remainder": "a - b * Math.floor(a / b)",
    "fmod": "a % b",
    "round": "Math.abs(a % 1) == 0.5 ? 2 * Math.round(a / 2) : Math.round(a)",
    "atan2": "Math.atan2(a, b)",
    "hypot": "Math.hypot(a, b)",
    "erf": "erf(a)",
    "relu": "a < 0 ? 0 : a",
    "sigmoid": "1 / (1 + Math.exp(-a))",
    "minimum": "Math.min(a, b)",
    "maximum": "Math.max(a, b)",
    "isnan": "a != a",
    "isinf": "Math.abs(a) == Infinity",
    "where": "a ? b : c",
    "logical_not": "!a",
    "logical_and": "!!(a && b)",
    "logical_or": "!!(a || b)",
    "logical_xor": "!a != !b",
}
CASTS = {torch.bool: "a != 0", torch.float32: "a"}
REDUCTIONS = "sum prod max min amax amin any argmax argmin"
VIEWS = "alias detach diagonal expand permute select slice split_with_sizes squeeze unsqueeze"
COPIES = "clone copy _to_copy lift_fresh_copy view _unsafe_view"
FACTORIES = "arange empty empty_permuted empty_strided full full_like linspace logspace scalar_tensor triu_indices"

View: TypeAlias = Tensor
"""Part of an array: a tensor without data, whose storage stands for the array."""


def numbers(tensor: Tensor) -> list[Any]:
    """Return a tensor's entries for JSON, which can hold an infinity only as a string."""
    return [x if math.isfinite(x) else json.dumps(x) for x in tensor.double().flatten().tolist()]


def translate(graph: GraphModule, constants: dict[tuple[Any, ...], int]) -> dict[str, Any]:
    """Return the program of a graph. Its constants are added to a table that programs share."""
    program, values = _Program(constants), dict[Node, Any]()
    for node in graph.graph.nodes:
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        if node.op == "placeholder":
            values[node] = program.array(node.meta["val"].shape)
        elif node.op == "get_attr":
            node.meta["val"] = getattr(graph, node.target)  # PyTorch 2.6 leaves it out.
            values[node] = program.constant(node.meta["val"])
        elif node.target is operator.getitem:
            if args[1] >= len(args[0]):
                raise _lacks(node.args[0].target)
            values[node] = args[0][args[1]]
        elif node.op == "call_function":
            example, operands = node.meta["val"], map_arg(node.args, lambda x: x.meta["val"])
            compares = node.target.overloadpacket.__name__ in COMPARISONS
            dtype = torch.result_type(*operands) if compares else getattr(example, "dtype", None)
            program.single = dtype == torch.float32
            values[node] = program.call(node.target, args, kwargs, example)
    return program.code | {"outputs": [program.describe(view) for view in args[0]]}


def _lacks(operation: object) -> NotImplementedError:
    return NotImplementedError(f"A live figure cannot run {operation}. Write it another way.")


class _Program:
    def __init__(self, constants: dict[tuple[Any, ...], int]) -> None:
        self.constants = constants
        # The size of each array, each constant array's place in the table, and the steps.
        self.code: dict[str, Any] = {"sizes": [], "fixed": {}, "steps": []}
        self.arrays: dict[torch.UntypedStorage, int] = {}  # The number of each.
        self.single = False  # Whether PyTorch rounds the next operation's operands to float32.

    def array(self, shape: Any) -> View:
        view = torch.empty(shape, device="meta")
        self.arrays[view.untyped_storage()] = len(self.arrays)
        self.code["sizes"].append(view.numel())
        return view

    def describe(self, view: View) -> list[Any]:
        array = self.arrays.get(view.untyped_storage(), 0)  # A place to paste at needs no number.
        return [array, view.shape, view.stride(), view.storage_offset()]

    def constant(self, value: Any) -> View:
        if isinstance(value, Tensor) and value.is_meta:
            return value
        tensor = torch.as_tensor(value, dtype=torch.float64).detach()
        uniform = tensor.numel() > 1 and bool((tensor == tensor.flatten()[0]).all())
        stored = tensor.flatten()[0] if uniform else tensor
        key = tuple(numbers(stored))
        self.code["fixed"][len(self.arrays)] = self.constants.setdefault(key, len(self.constants))
        return self.array(stored.shape).expand(tensor.shape)

    def step(self, name: str, operands: list[View], *shapes: Any, option: Any = None) -> list[View]:
        results = [self.array(shape) for shape in shapes]
        filled = [self.arrays[result.untyped_storage()] for result in results]
        self.code["steps"].append([name, list(map(self.describe, operands)), filled, option])
        return results

    def map(self, formula: str, operands: list[Any], shape: Any) -> View:
        views = [self.constant(operand).expand(shape) for operand in operands]
        if self.single:
            formula = re.sub(r"\b[abc]\b", r"Math.fround(\g<0>)", f"Math.fround({formula})")
        return self.step("map", views, shape, option=formula)[0]

    def along(self, name: str, x: View, axes: list[int], *shapes: Any) -> list[View]:
        """Run a step on the rows that lie along some axes of x."""
        rows = x.movedim(axes, list(range(-len(axes), 0)))
        length = math.prod(x.shape[axis] for axis in axes)
        return self.step(name, [rows], *shapes, option=length)

    def paste(self, shape: Any, pieces: list[tuple[View, View]]) -> View:
        """Fill a new array with views, each at its place, which is a view of an array of that shape."""
        targets = [self.describe(place) for _, place in pieces]
        views = [view.expand_as(place) for view, place in pieces]
        return self.step("paste", views, shape, option=targets)[0]

    def call(self, operation: Any, args: Any, kwargs: Any, result: Any) -> Any:
        """Add an ATen operation, given an example of its result, and return the views that hold it."""
        name = operation.overloadpacket.__name__
        schema = torch_private.schema(operation).arguments
        given = {p.name: p.default_value for p in schema} | kwargs
        given |= {p.name: arg for p, arg in zip(schema, args, strict=False)}
        example = result[0] if isinstance(result, tuple | list) else result
        x, shape = args[0], example.shape
        if example.is_complex() or (example.is_floating_point() and example.itemsize < 4):
            raise _lacks(f"{operation} in {example.dtype}")
        if example.dtype == torch.bool:
            name = name.replace("bitwise", "logical")

        if name in FACTORIES.split():
            made = operation(*args, **kwargs | {"device": "cpu"})
            return self.constant(made.zero_() if name.startswith("empty") else made)
        if name in VIEWS.split():
            return operation(*args, **kwargs)
        if name in COPIES.split():
            x = self.constant(args[1]).expand(shape) if name == "copy" else x
            if name in ("copy", "_to_copy") and example.dtype != torch.float64:
                x = self.map(CASTS.get(example.dtype, "Math.trunc(a)"), [x], shape)
            if x.shape != shape and not x.is_contiguous():
                x = self.map("a", [x], x.shape)
            return x.view(shape)
        if name in POINTWISE:
            formula = POINTWISE[name]
            if given.get("alpha", 1) != 1:
                formula = formula.replace("b", f"{float(given['alpha'])} * b")
            if given.get("rounding_mode"):
                formula = f"Math.{given['rounding_mode']}({formula})"
            if given.get("decimals"):
                raise _lacks(operation)
            if example.dtype == torch.bool:
                formula = f"!!({formula})"
            return self.map(formula, list(args), shape)
        if name == "clamp":
            low = -math.inf if given["min"] is None else given["min"]
            high = math.inf if given["max"] is None else given["max"]
            return self.map("a < b ? Math.min(b, c) : a > c ? c : a", [x, low, high], shape)
        if name in REDUCTIONS.split() and "other" not in given:
            dim = given.get("dim")
            axes = [dim] if isinstance(dim, int) else dim or list(range(x.ndim))
            name = {"amax": "max", "amin": "min"}.get(name, name)
            return self.along(name, x, axes if x.ndim else [], shape)[0]
        return self._rearrange(name, args, given, shape)

    def _rearrange(self, name: str, args: Any, given: dict[str, Any], shape: Any) -> Any:
        x, whole = args[0], torch.empty(shape, device="meta")
        if name in ("cumsum", "sort"):
            axis, moved = given["dim"], x.movedim(given["dim"], -1).shape
            name += "Down" if given.get("descending") else ""
            rows = self.along(name, x, [axis], *[moved] * (1 if name == "cumsum" else 2))
            views = [row.movedim(-1, axis) for row in rows]
            return views[0] if name == "cumsum" else views
        if name == "cat":
            parts = [part for part in x if part.numel()]
            places = whole.split([part.shape[given["dim"]] for part in parts], given["dim"])
            return self.paste(shape, list(zip(parts, places, strict=True)))
        if name in ("slice_scatter", "select_scatter", "diagonal_scatter"):
            place = getattr(torch.ops.aten, name.removesuffix("_scatter"))(whole, *args[2:])
            return self.paste(shape, [(x, whole), (args[1], place)])
        if name == "constant_pad_nd" and min(given["pad"]) >= 0:
            place = whole
            for axis, before in enumerate(given["pad"][::2], 1):
                place = place.narrow(-axis, before, x.shape[-axis])
            return self.paste(shape, [(self.constant(given["value"]), whole), (x, place)])
        if name in ("flip", "repeat"):  # Done to the entries' positions, it shows which to take.
            positions = torch.arange(x.numel()).view(x.shape)
            name, args = "take", [x, self.constant(getattr(positions, name)(args[1]))]
        if name == "take":
            return self.step("take", list(args), shape)[0]
        return self._algebra(name, args, given, shape)

    def _algebra(self, name: str, args: Any, given: dict[str, Any], shape: Any) -> Any:
        if name in ("mm", "bmm"):
            a, b = args
            sizes = [*shape[-2:], a.shape[-1]]
            return self.step("matmul", [a, b.mT], shape, option=sizes)[0]
        if name == "_linalg_eigh" and given["UPLO"] == "L":
            return self.step("eigh", [args[0]], shape, args[0].shape, option=shape[-1])
        if name == "linalg_cholesky_ex" and not given["upper"]:
            return self.step("cholesky", [args[0]], shape, option=shape[-1])
        if name in ("_linalg_solve_ex", "linalg_inv_ex") and given.get("left", True):
            a, n = args[0], args[0].shape[-1]
            b = self.constant(args[1] if name == "_linalg_solve_ex" else torch.eye(n))
            batch = shape[:-1] if len(shape) < a.ndim else shape[:-2]
            return self.step("solve", [a.expand((*batch, n, n)), b.expand(shape)], shape, option=n)
        raise _lacks(f"aten.{name}")
