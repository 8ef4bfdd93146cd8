"""Translate a JAX function of one sample into ONNX nodes that take a batch.

A value is either a constant, which is folded during conversion, or a `Tensor` with one flat row per
sample. Any slice, concatenation or reshape is then one Gather.
"""

import json
import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from string import ascii_lowercase
from typing import Any, NamedTuple

import jax
import numpy as np
import onnx
from jax.extend.core import Literal
from onnx import helper, numpy_helper

from endorl.core.errors import UsageError

OPSET, IR_VERSION = 17, 8
SUPPORTED_DTYPES = (np.bool_, np.integer, np.float16, np.float32, np.float64)
ELEMENTWISE = {
    **{x: x.capitalize() for x in ("add", "sub", "mul", "div", "max", "min", "neg", "abs", "pow")},
    **{x: x.capitalize() for x in ("tanh", "exp", "log", "sqrt", "erf", "sin", "cos", "sign")},
    **{x: x.capitalize() for x in ("and", "or", "xor", "not", "round", "floor", "ceil")},
    **{"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"},
    "logistic": "Sigmoid",
}
# ONNX has these only for booleans at this opset.
LOGICAL = {"and", "or", "xor", "not", "reduce_and", "reduce_or"}
BOOLEAN_EXTREMA = {"max": "Or", "min": "And"}
# Primitives in terms of others. Each ignores extra parameters, such as `accuracy`, which JAX
# releases keep adding.
DECOMPOSITIONS: dict[str, Callable] = {
    "ne": lambda x, z, **_: ~(x == z),
    "square": lambda x, **_: x * x,
    "integer_pow": lambda x, y, **_: jax.lax.pow(x, np.asarray(y, x.dtype)),
    "rsqrt": lambda x, **_: 1 / jax.lax.sqrt(x),
    "log1p": lambda x, **_: jax.lax.log(1 + x),
    "expm1": lambda x, **_: jax.lax.exp(x) - 1,
    "erfc": lambda x, **_: 1 - jax.lax.erf(x),
    "stop_gradient": lambda x, **_: x,
    "name": lambda x, **_: x,
    "is_finite": lambda x, **_: abs(x) < np.inf,
    "clamp": lambda low, x, high, **_: jax.lax.min(jax.lax.max(x, low), high),
    "reduce_or": lambda x, axes, **_: x.astype(np.float32).max(axes) > 0,
    "reduce_and": lambda x, axes, **_: x.astype(np.float32).min(axes) > 0,
}
REDUCTIONS = {"reduce_sum": "ReduceSum", "reduce_max": "ReduceMax", "reduce_min": "ReduceMin"}
# Primitives that rearrange the elements of all their operands.
CONCATENATIONS = {"concatenate", "stack", "pad"}
# Primitives that rearrange the elements of their first operand. Any others are indices.
REARRANGEMENTS = {
    *("slice", "dynamic_slice", "gather", "split", "unstack", "squeeze", "reshape", "transpose"),
    *("broadcast_in_dim", "rev", "copy", "tile"),
}
CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2"}


class Tensor(NamedTuple):
    """A symbolic ONNX value, stored with the shape (batch, prod(shape))."""

    name: str
    shape: tuple[int, ...]
    """The shape of one sample."""
    dtype: np.dtype


class GraphBuilder:
    """Builds an ONNX graph from inputs and traced JAX functions."""

    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._names = (f"value {number}" for number in count())

    def add_input(self, name: str, shape: tuple[int, ...], dtype: Any) -> Tensor:
        """Declare a graph input of shape (batch, *shape)."""
        self._inputs.append(_create_value_info(name, shape, dtype))
        return Tensor(self._add_reshape(name, [math.prod(shape)]), shape, np.dtype(dtype))

    def add_function(self, function: Callable, *arguments: Any) -> list[Any]:
        """Add the nodes of `function(*arguments)`, and return the leaves of its result.

        Raises:
            UsageError: If `function` uses an unsupported primitive or dtype.
        """
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arguments]
        return self._convert_jaxpr(jax.make_jaxpr(function)(*shapes), arguments)

    def build_model(self, outputs: dict[str, Any], metadata: dict[str, Any]) -> onnx.ModelProto:
        """Return the model that computes the named `outputs`, with `metadata` as JSON values."""
        for name, value in outputs.items():
            reshaped = self._add_reshape(self._ensure_batched(value), value.shape)
            self._nodes.append(helper.make_node("Identity", [reshaped], [name]))
        # Eliminate dead nodes and constants, which runtimes warn about.
        live_names, nodes = set(outputs), []
        for node in reversed(self._nodes):
            if node.output[0] in live_names:
                live_names.update(node.input)
                nodes.append(node)
        output_infos = [_create_value_info(name, x.shape, x.dtype) for name, x in outputs.items()]
        constants = [constant for constant in self._constants if constant.name in live_names]
        graph = helper.make_graph(nodes[::-1], "endorl", self._inputs, output_infos, constants)
        opsets = [helper.make_opsetid("", OPSET)]
        model = helper.make_model(
            graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="endorl"
        )
        helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
        return model

    def _add_node(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        names = [x if isinstance(x, str) else self._add_constant(x) for x in inputs]
        self._nodes.append(helper.make_node(operator, names, [next(self._names)], **attributes))
        return self._nodes[-1].output[0]

    def _add_constant(self, value: Any) -> str:
        self._constants.append(numpy_helper.from_array(np.asarray(value), next(self._names)))
        return self._constants[-1].name

    def _add_reshape(self, name: str, shape: Sequence[int]) -> str:
        return self._add_node("Reshape", name, np.array([0, *shape], np.int64))

    def _ensure_batched(self, value: Any) -> str:
        """Return the name of `value` as a (batch, size) tensor. A constant is broadcast."""
        if isinstance(value, Tensor):
            return value.name
        batch = self._add_node("Shape", self._inputs[0].name, end=1)
        shape = self._add_node("Concat", batch, np.ones(1, np.int64), axis=0)
        return self._add_node("Expand", np.reshape(value, (1, -1)), shape)

    def _add_gather(self, name: str, size: int, index: Any) -> str:
        index = np.asarray(index, np.int64).ravel()
        is_identity = np.array_equal(index, np.arange(size))
        return name if is_identity else self._add_node("Gather", name, index, axis=1)

    def _convert_jaxpr(self, traced: Any, arguments: Sequence[Any]) -> list[Any]:
        jaxpr, constants = getattr(traced, "jaxpr", traced), getattr(traced, "consts", ())
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

        def read_variable(variable: Any) -> Any:
            value = variable.val if isinstance(variable, Literal) else values[variable]
            dtype = variable.aval.dtype
            is_key = jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
            return value if isinstance(value, Tensor) or is_key else np.asarray(value, dtype)

        for equation in jaxpr.eqns:
            results = self._convert_equation(equation, list(map(read_variable, equation.invars)))
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read_variable, jaxpr.outvars))

    def _convert_equation(self, equation: Any, operands: list[Any]) -> list[Any]:
        primitive, params = equation.primitive, equation.params
        if primitive.name in CALLS:
            return self._convert_jaxpr(params.get("jaxpr") or params["call_jaxpr"], operands)
        if not any(isinstance(operand, Tensor) for operand in operands):
            return jax.tree.leaves(primitive.bind(*operands, **params))
        results = [variable.aval for variable in equation.outvars]
        _check_dtypes(primitive.name, results)
        if primitive.name in DECOMPOSITIONS:
            return self.add_function(partial(DECOMPOSITIONS[primitive.name], **params), *operands)
        if primitive.name in CONCATENATIONS | REARRANGEMENTS:
            names = self._convert_rearrangement(primitive, params, operands)
        else:
            names = [self._convert_arithmetic(primitive.name, params, operands, results[0])]
        return [Tensor(name, x.shape, x.dtype) for name, x in zip(names, results, strict=True)]

    def _convert_rearrangement(
        self, primitive: Any, params: dict[str, Any], operands: list[Any]
    ) -> list[str]:
        """Apply `primitive` to the element indices, and gather the elements at the result."""
        data = operands if primitive.name in CONCATENATIONS else operands[:1]
        if any(isinstance(operand, Tensor) for operand in operands[len(data) :]):
            raise _create_unsupported_error(f"{primitive.name} at an input-dependent index")
        offsets = np.cumsum([0, *(math.prod(x.shape) for x in data)])
        blocks = np.split(np.arange(offsets[-1], dtype=np.int32), offsets[1:-1])
        source_indices = [block.reshape(x.shape) for block, x in zip(blocks, data, strict=True)]
        gathered = primitive.bind(*source_indices, *operands[len(data) :], **params)
        rows = [self._ensure_batched(x) for x in data if math.prod(x.shape)]
        concatenated = self._add_node("Concat", *rows, axis=1) if len(rows) > 1 else rows[0]
        return [self._add_gather(concatenated, offsets[-1], x) for x in jax.tree.leaves(gathered)]

    def _convert_arithmetic(
        self, name: str, params: dict[str, Any], operands: list[Any], result: Any
    ) -> str:
        def broadcast_operand(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return np.broadcast_to(x, result.shape).ravel() if x.size > 1 else x.ravel()
            index = np.arange(math.prod(x.shape)).reshape(x.shape)
            return self._add_gather(x.name, index.size, np.broadcast_to(index, result.shape))

        size, onnx_dtype = math.prod(result.shape), helper.np_dtype_to_tensor_dtype(result.dtype)
        if name in BOOLEAN_EXTREMA and result.dtype == bool:
            return self._add_node(BOOLEAN_EXTREMA[name], *map(broadcast_operand, operands))
        if name in ELEMENTWISE:
            # JAX caches a NumPy constant's dtype across changes of `jax_enable_x64`.
            dtype = next(x.dtype for x in operands if isinstance(x, Tensor))
            cast = [self._add_cast(x, dtype) if x.dtype.kind == dtype.kind else x for x in operands]
            return self._add_node(ELEMENTWISE[name], *map(broadcast_operand, cast))
        if name == "select_n" and operands[0].dtype == bool:
            condition, if_false, if_true = map(broadcast_operand, operands)
            if result.dtype != bool:
                return self._add_node("Where", condition, if_true, if_false)
            # onnxruntime has no Where for booleans.
            false_branch = self._add_node("And", self._add_node("Not", condition), if_false)
            return self._add_node("Or", self._add_node("And", condition, if_true), false_branch)
        if name == "convert_element_type":
            return self._add_node("Cast", operands[0].name, to=onnx_dtype)
        if name == "dot_general":
            # JAX multiplies operands of different types, and ONNX does not.
            left, right = (self._add_cast(operand, result.dtype) for operand in operands)
            product = self._convert_dot_general(left, right, params["dimension_numbers"])
            return self._add_reshape(product, [size])
        if name not in {*REDUCTIONS, "argmax"}:
            raise _create_unsupported_error(name)
        reshaped, axes = self._add_reshape(*operands[0][:2]), [axis + 1 for axis in params["axes"]]
        if name == "argmax":
            index = self._add_node("ArgMax", reshaped, axis=axes[0])
            reduced = self._add_node("Cast", index, to=onnx_dtype)
        elif name == "reduce_sum":
            reduced = self._add_node("ReduceSum", reshaped, np.array(axes, np.int64))
        else:
            reduced = self._add_node(REDUCTIONS[name], reshaped, axes=axes)
        return self._add_reshape(reduced, [size])

    def _add_cast(self, value: Any, dtype: np.dtype) -> Any:
        if value.dtype == dtype:
            return value
        if not isinstance(value, Tensor):
            return value.astype(dtype)
        name = self._add_node("Cast", value.name, to=helper.np_dtype_to_tensor_dtype(dtype))
        return Tensor(name, value.shape, dtype)

    def _convert_dot_general(self, left: Any, right: Any, dimensions: Any) -> str:
        (contracting_axes, _), (batch_axes, _) = dimensions
        # The subscript z is reserved for the sample axis.
        letters = iter(ascii_lowercase[:-1])
        left_indices, right_indices = ([next(letters) for _ in x.shape] for x in (left, right))
        for left_axes, right_axes in dimensions:
            for left_axis, right_axis in zip(left_axes, right_axes, strict=True):
                right_indices[right_axis] = left_indices[left_axis]
        output_indices = [left_indices[axis] for axis in batch_axes]
        all_indices = left_indices + right_indices
        output_indices += [index for index in all_indices if all_indices.count(index) == 1]
        terms = [
            ("z" if isinstance(operand, Tensor) else "") + "".join(indices)
            for operand, indices in ((left, left_indices), (right, right_indices))
        ]
        inputs = [self._add_reshape(*x[:2]) if isinstance(x, Tensor) else x for x in (left, right)]
        is_matmul = len(contracting_axes) == 1 and not batch_axes and len(right_indices) == 2
        if is_matmul and terms[1] == left_indices[-1] + output_indices[-1]:
            return self._add_node("MatMul", *inputs)
        equation = f"{','.join(terms)}->z{''.join(output_indices)}"
        return self._add_node("Einsum", *inputs, equation=equation)


def _create_value_info(name: str, shape: tuple[int, ...], dtype: Any) -> onnx.ValueInfoProto:
    onnx_dtype = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, onnx_dtype, ["batch", *shape])


def _check_dtypes(operation: str, results: Sequence[Any]) -> None:
    for dtype in (result.dtype for result in results):
        if not any(jax.dtypes.issubdtype(dtype, kind) for kind in SUPPORTED_DTYPES):
            raise UsageError(
                f"The network computes {operation} in {dtype}, which ONNX export does not support. "
                "Use float32."
            )
        if operation in LOGICAL and dtype != np.bool_:
            raise _create_unsupported_error(f"bitwise {operation} on {dtype}")


def _create_unsupported_error(operation: str) -> UsageError:
    return UsageError(
        f"The network uses {operation}, which ONNX export does not support. Build it from "
        "matrix products, reshapes, sums and the usual activations."
    )
