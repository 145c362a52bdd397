"""Records what a module's `forward` does, as a graph of standard layers and functions.

It runs on PyTorch's meta tensors, which have a shape and no values. So it computes nothing, moves no
statistic, and cannot take a branch that depends on the input's values.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from layerseq.arrays import Shape
from layerseq.containers.merges import add, concat
from layerseq.errors import BadTypeError, LayerseqError
from layerseq.ported.operators import Combine
from layerseq.porting import builders, operations, reference
from layerseq.porting.modules import BY_HAND, Conversion, refuse
from layerseq.upstream.packages import package_of

_SIZES = frozenset({"shape", "size", "len", "numel", "nelement"})
_PROPERTIES = frozenset({"dim", "ndim", "ndimension", "dtype", "device", "is_cuda", "is_floating_point"})
_VALUES = frozenset({"bool", "int", "float", "index", "item", "tolist", "numpy", "array"})
_CASTS = frozenset({"to", "float", "double", "half", "bfloat16", "long", "type_as", "contiguous", "cpu"})
_MAKERS = frozenset({"tensor", "zeros", "ones", "full", "eye", "arange", "linspace"})
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}
_SHARING_MEMORY = (
    nn.Identity,
    nn.Flatten,
    nn.Unflatten,
    nn.Dropout,
    nn.Dropout1d,
    nn.Dropout2d,
    nn.Dropout3d,
)


@dataclasses.dataclass(eq=False)
class ModuleRun:
    """One call of a module that has a `forward` of its own, or of a Sequential."""

    module: nn.Module
    path: str


class Made(NamedTuple):
    """A tensor that the `forward` makes from numbers."""

    make: Callable[[], Tensor]


@dataclasses.dataclass(eq=False)
class Node:
    """One tensor, and how it is computed."""

    source: (
        Any  # what a rule of `operations.py` gives; or a tensor, or `Made`; None for the input and a tuple
    )
    key: object  # equal in two traces if they do the same here
    inputs: list["Node"]
    shape: Shape
    dtype: torch.dtype
    runs: tuple[ModuleRun, ...]  # those that it lies in, outermost first
    owner: nn.Module | None = None  # the user's module that it is the output of
    is_merge: bool = False  # whether its source takes a tuple of its inputs


@dataclasses.dataclass(eq=False)
class _Known:
    """What a tensor of the run stands for at present."""

    tensor: Tensor
    node: Node
    sharing: list["_Known"]  # all that may have the same memory
    is_stale: bool = False  # whether one of the others has been written to


class Recording(NamedTuple):
    """The nodes that the output depends on, from the input to the output."""

    nodes: list[Node]
    reads_sizes: bool


def record(root: nn.Module, x: Tensor, conversion: Conversion) -> Recording:
    """Runs `root` on the meta tensor `x`, in the modes that it has."""
    recorder = _Recorder(root, x, conversion)
    with contextlib.ExitStack() as stack:
        for module in recorder.paths:
            stack.enter_context(
                _with_forward(module, functools.partial(recorder.call, module, module.forward))
            )
        with torch.inference_mode(False), torch.enable_grad(), recorder:
            try:
                output = root(x)
            finally:
                if recorder.refusal:  # The user's code may have caught it.
                    raise recorder.refusal
    return Recording(recorder.leading_to(output), recorder.reads_sizes)


@contextlib.contextmanager
def _with_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    attributes = vars(module)
    own = {name: attributes[name] for name in attributes.keys() & {"forward"}}
    try:
        attributes["forward"] = forward
        yield
    finally:
        attributes.pop("forward", None)
        attributes.update(own)


def _name_of(function: Any) -> str:
    name = function.__name__
    return function.__self__.__name__ if name == "__get__" else name


def _tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in jax.tree.leaves(tree, is_leaf=_is_leaf) if isinstance(leaf, Tensor)]


def _is_leaf(value: object) -> bool:
    return type(value) not in (tuple, list, dict)


def _mapped(function: Callable[[Tensor], Any], tree: Any) -> Any:
    return jax.tree.map(
        lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, tree, is_leaf=_is_leaf
    )


def _on_meta(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_meta else _blank(tensor)


def _blank(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


class _Recorder(TorchFunctionMode):
    """PyTorch hands it each call of a function on tensors, and `record` each call of a module."""

    def __init__(self, root: nn.Module, x: Tensor, conversion: Conversion):
        super().__init__()
        self._conversion = conversion
        self.paths = {module: path for path, module in reversed(list(reference.by_path(root)))}
        for module, path in self.paths.items():
            for name, child in module.named_children():
                if "/" in name:
                    refuse(
                        child,
                        f"{path}/{name}".lstrip("/"),
                        "has a slash in its name, which separates paths here. Rename it.",
                    )
        self._runs = [ModuleRun(root, "")]
        self._nodes: list[Node] = []
        self._known: dict[int, _Known] = {}  # by the id of the tensor
        self._is_in_layer = False
        self.reads_sizes = False
        self.refusal: LayerseqError | None = None
        self._add(x, None, "input", [])

    def _refuse(self, fault: str) -> NoReturn:
        run = self._runs[-1]
        refuse(run.module, run.path, f"{fault}. {BY_HAND}", BadTypeError)

    @contextlib.contextmanager
    def _keeping_refusal(self) -> Iterator[None]:
        try:
            yield
        except LayerseqError as error:
            self.refusal = self.refusal or error
            raise

    # Tensors.

    def _add(
        self, tensor: Tensor, source: Any, key: object, inputs: list[Node], base: Tensor | None = None
    ) -> Node:
        """Makes `tensor` a new node. It may have the memory of `base`, or be `base` after a write."""
        node = Node(source, key, inputs, tuple(tensor.shape), tensor.dtype, tuple(self._runs))
        self._nodes.append(node)
        self._bind(tensor, node, base)
        return node

    def _bind(self, tensor: Tensor, node: Node, base: Tensor | None) -> None:
        sharing = self._known[id(base)].sharing if id(base) in self._known else []
        if tensor is base:
            if any(not known.node.inputs and known.node.source is not None for known in sharing):
                self._refuse("writes to a parameter or a buffer")
            for known in sharing:
                known.is_stale = True
        self._known[id(tensor)] = _Known(tensor, node, sharing)
        sharing.append(self._known[id(tensor)])

    def _stand_in(self, tensor: Tensor) -> Tensor:
        """A parameter or a buffer gets a new node for each use."""
        if tensor.is_meta:
            return tensor
        if tensor.grad_fn is not None:
            self._refuse("uses a tensor that was computed from its parameters outside this call")
        stand_in = _on_meta(tensor)
        self._add(stand_in, tensor, id(tensor), [])
        return stand_in

    def _node_of(self, tensor: Tensor, may_be_expanded: bool = False) -> Node:
        known = self._known.get(id(tensor))
        if known is None:
            self._refuse(
                "uses a tensor from an earlier call, an autograd Function or the positions of a maximum"
            )
        if known.is_stale:
            self._refuse("uses a tensor after it has written to a view of it in place")
        if known.node.shape != tensor.shape and not may_be_expanded:
            self._refuse("expands a tensor for something else than arithmetic or a concatenation")
        return known.node

    def _require_gradients(self) -> None:
        if not torch.is_grad_enabled():
            self._refuse("computes without gradients, as under torch.no_grad or in an autograd Function")

    def leading_to(self, output: object) -> list[Node]:
        """The input, and the nodes that the output of the whole module depends on."""
        if type(output) is tuple and output and all(isinstance(item, Tensor) for item in output):
            last = self._add(
                torch.empty(0), None, "tuple", [self._node_of(self._stand_in(item)) for item in output]
            )
            last.is_merge = True
        elif isinstance(output, Tensor):
            last = self._node_of(self._stand_in(output))
        else:
            self._refuse(f"returns a {type(output).__name__}, and not a tensor or a tuple of them")
        needed = {last}
        for node in reversed(self._nodes):
            if node in needed:
                needed.update(node.inputs)
        if self._nodes[0] not in needed:
            self._refuse("does not use its input")
        return [node for node in self._nodes if node in needed]

    # Modules.

    def call(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The module's output."""
        if self._is_in_layer:
            return forward(*args, **kwargs)
        is_root = module is self._runs[0].module and module not in self._conversion.classes
        self._runs += [] if is_root else [ModuleRun(module, self.paths[module])]
        try:
            with self._keeping_refusal():
                if module in self._conversion.classes:
                    return self._layer(module, *args, **kwargs)
                return self._own_forward(module, forward, args, kwargs)
        finally:
            del self._runs[len(self._runs) - (not is_root) :]

    @contextlib.contextmanager
    def _unrecorded(self) -> Iterator[None]:
        try:
            self._is_in_layer = True
            yield
        finally:
            self._is_in_layer = False

    def _own_forward(
        self, module: nn.Module, forward: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        is_pytorchs = package_of(getattr(forward, "__module__", None) or "torch") == "torch"
        if is_pytorchs and not isinstance(module, nn.Sequential):
            children = reference.children_of(module)
            hint = (
                f". If it only wraps '{children[0][0]}', pass that in its place" if len(children) == 1 else ""
            )
            self._refuse(f"is not among the layers that from_torch knows{hint}")
        count = len(self._nodes)
        output = forward(*args, **kwargs)
        if len(self._nodes) > count or len(self._runs) == 1 or not isinstance(output, Tensor):
            return output
        with self._unrecorded():  # It does nothing, and yet keeps its name and its position.
            output, given = _blank(output), self._stand_in(output)
            self._as_output(module, self._add(output, "nothing", id(module), [self._node_of(given)], given))
        return output

    def _as_output(self, module: nn.Module, node: Node) -> None:
        node.owner, node.runs = module, node.runs[:-1]

    def _layer(self, module: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        self._require_gradients()
        given = [*args, *kwargs.values()]
        if len(given) != 1 or not isinstance(given[0], Tensor):
            self._refuse("is called with something else than one tensor")
        with self._unrecorded():
            self._conversion.layer_for(module, self.paths[module])
            x = self._stand_in(given[0])
            inputs = [self._node_of(x)]
            tensors = dict([*module.named_parameters(), *module.named_buffers()])
            output = torch.func.functional_call(module, _mapped(_on_meta, tensors), _blank(x))
            if getattr(module, "inplace", False):
                output = x
            base = x if output is x or isinstance(module, _SHARING_MEMORY) else None
            self._as_output(module, self._add(output, module, id(module), inputs, base))
        return output

    # Functions.

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        args, kwargs = tuple(args), dict(kwargs or {})
        if self._is_in_layer:
            return func(*args, **kwargs)
        with self._keeping_refusal():
            return self._function(func, args, kwargs)

    def _function(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        full_name = _name_of(function)
        name = full_name.strip("_")
        if name in _SIZES or name in _PROPERTIES or name == "set_grad_enabled":
            self.reads_sizes |= name in _SIZES
            return function(*args, **kwargs)
        if name in _VALUES and full_name not in ("float", "int", "bool"):
            self._refuse("reads the values of a tensor, as for a branch, which compiled code cannot do")
        if name in _MAKERS and not _tensors_in((args, kwargs)):
            kwargs.pop("device", None)
            output = function(*args, **kwargs, device="meta")
            made = Made(functools.partial(function, *args, **kwargs, device="cpu"))
            self._add(output, made, (name, repr(args), kwargs), [])
            return output
        self._require_gradients()
        if not args and "input" in kwargs:
            args = (kwargs.pop("input"),)
        if name in ("view_as", "reshape_as"):
            name, function, args, self.reads_sizes = "reshape", torch.reshape, (args[0], args[1].shape), True
        if name in _CASTS or name in ("clone", "expand", "expand_as"):
            return self._same_values(name, function, args, kwargs)
        if name == "linear" and any(
            tensor.is_meta or not isinstance(tensor, nn.Parameter)
            for tensor in _tensors_in((args[1:], kwargs))
        ):
            return self._product(*args, **kwargs)
        is_operator = full_name.startswith("__i") and name[1:] in operations.RULES
        is_in_place = is_operator or (full_name.endswith("_") and not full_name.endswith("__"))
        return self._by_rule(name[1:] if is_operator else name, function, args, kwargs, is_in_place)

    def _product(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """A linear layer whose weight is computed, as by a mask."""
        with self:  # PyTorch has turned this mode off for the time of a call.
            return x @ weight.t() if bias is None else x @ weight.t() + bias

    def _same_values(self, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        """These need no layer, but for a new dtype. What is expanded is left to broadcasting."""
        x = self._stand_in(args[0])
        node = self._node_of(x, may_be_expanded=True)
        if name in ("to", "cpu"):
            dtypes = [getattr(each, "dtype", each) for each in (*args[1:], *kwargs.values())]
            output = x.to(next((each for each in dtypes if isinstance(each, torch.dtype)), x.dtype))
        else:
            output = function(x, *_mapped(_on_meta, args[1:]), **kwargs)
        if output.dtype != x.dtype:
            dtype = jax.dtypes.canonicalize_dtype(builders.dtype_of(output))
            self._add(output, functools.partial(jnp.asarray, dtype=dtype.name), dtype, [self._node_of(x)])
        elif output is not x:
            self._bind(output, node, None if name == "clone" else x)
        return output

    def _by_rule(
        self, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], is_in_place: bool
    ) -> Any:
        if name not in operations.RULES:
            self._refuse(f"calls '{name}', which from_torch cannot port")
        if name in operations.WITH_WEIGHTS:
            args = (self._stand_in(args[0]), *args[1:])
            operands, key = [args[0]], _mapped(id, (args[1:], kwargs))
        else:
            args, kwargs = _mapped(self._stand_in, (args, kwargs))
            operands, key = _tensors_in((args, kwargs)), _mapped(lambda _: None, (args, kwargs))
        options = {_NUMPY_NAMES.get(option, option): value for option, value in kwargs.items()}
        is_in_place |= options.pop("inplace", False)
        try:
            source = operations.RULES[name](*args, **options)
        except TypeError:
            keywords = "".join(f", {option}=" for option in options)
            self._refuse(f"calls '{name}' with arguments that from_torch cannot port: {name}(...{keywords})")
        except builders.SettingError as error:
            self._refuse(str(error))
        meta_args, meta_kwargs = _mapped(_on_meta, (args, kwargs))
        output = function(*meta_args, **meta_kwargs)
        is_dropout = name.startswith("dropout")
        if isinstance(source, operations.Reshaping) or is_dropout:
            key = source.p if is_dropout else None
        elif name == "squeeze":
            key = getattr(source, "keywords", None)
        inputs = self._inputs(source, operands, output)
        base = operands[0] if is_in_place or name in operations.VIEWS else None
        if isinstance(source, list):
            for number, (each, tensor) in enumerate(zip(source, output, strict=False)):
                self._add(tensor, each, (name, key, number), inputs, base)
            return output
        output = operands[0] if is_in_place else _blank(output)
        node = self._add(output, source, (name, key), inputs, base)
        node.is_merge = len(inputs) > 1 or not isinstance(next(iter(args), None), Tensor | int | float)
        return output

    def _inputs(self, source: Any, operands: list[Tensor], output: Any) -> list[Node]:
        """An operand may be expanded only where the port's own broadcasting gives it the same shape."""
        nodes = [self._node_of(operand, may_be_expanded=True) for operand in operands]
        shapes = [node.shape for node in nodes]
        if shapes != [operand.shape for operand in operands]:
            is_elementwise = source is add or (isinstance(source, Combine) and source.operation != "matmul")
            if is_elementwise or isinstance(source, concat):
                found = jax.eval_shape(source, [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes])
                if found.shape == output.shape:
                    return nodes
        return list(map(self._node_of, operands))
