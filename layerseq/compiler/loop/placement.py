"""Where `fit` puts state and batches."""

import contextlib
import math
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from layerseq import paths
from layerseq.arrays import Array, PyTree, Spread, is_on_host, spread_of
from layerseq.compiler.loop import explicit
from layerseq.compiler.loop.chunk import Chunk
from layerseq.compiler.runtime.holding import Held
from layerseq.devices import put, through_host
from layerseq.errors import BadTypeError, BadValueError, require_choice
from layerseq.paths import Keywords
from layerseq.upstream.traces import is_tracer

Result = TypeVar("Result")


class Placement:
    """Leaves arrays where they are: on one device, or sharded as the user sharded them."""

    members_multiple = 1
    is_shared = False  # with other processes
    splits_state = False  # whether it chooses an axis of each array to split, as "fsdp" does

    def __init__(self) -> None:
        self._devices: set[jax.Device] = set()  # those that the models are committed to
        # By id, the last arrays that were moved, each with its copy. Many chunks share one data set.
        self._moved: dict[int, tuple[Array, Array]] = {}

    @staticmethod
    def of(mesh: Mesh | None, shard: str) -> "Placement":
        """The placement that these arguments of `fit` ask for."""
        require_choice("shard", shard, "data", "fsdp")
        if mesh is not None:
            return OnMesh(mesh, shard)
        if shard == "fsdp":
            raise BadValueError(
                'shard="fsdp" needs a mesh, such as jax.make_mesh((jax.device_count(),), ("data",)).'
            )
        return Placement()

    @staticmethod
    def across_members(mesh: Mesh | None) -> "Placement":
        """One that spreads the members of an ensemble over a mesh, by default over all devices."""
        return AcrossMembers(mesh)

    @staticmethod
    def call(function: Callable[..., Any], model: nnx.Module, batch: PyTree, keywords: Keywords) -> Any:
        """In a step, `function(model, *batch, **keywords)` with the axes that the user's own mesh has."""
        return explicit.call(function, model, batch, keywords)

    def note_model(self, model: nnx.Pytree) -> None:
        """Learns where a model lies, so that its data can go there."""
        for _, node in paths.walk(model):
            if isinstance(node, nnx.Variable):
                value = node.get_raw_value()
                if type(value) is Held and not value.holding.is_lost:
                    value = getattr(value.holding, "array", None)  # One that was released has none.
                if isinstance(value, jax.Array) and not is_tracer(value) and value.committed:
                    self._devices.update(value.sharding.device_set)

    @property
    def device(self) -> jax.Device | None:
        """The one device that the models are committed to, if there is one."""
        if len(self._devices) != 1:
            return None
        return next(iter(self._devices))

    def traced(self, trace: Callable[[], Result]) -> Result:
        """The result of `trace`, which traces a step, in the context."""
        with self.context():
            return trace()

    def context(self) -> contextlib.AbstractContextManager[Any]:
        """The context in which to trace and run."""
        return contextlib.nullcontext()

    def state(self, arrays: Sequence[Array], stacked: Collection[int] = ()) -> list[Spread]:
        """For each array of the state, its sharding, or None to leave it.

        Where it `splits_state`, `stacked` has the numbers of the arrays whose first axis goes over layers.
        """
        own = list(map(spread_of, arrays))
        replicated = self.replicated(own)
        if replicated is None:
            return own
        pairs = zip(arrays, own, strict=True)
        return [sharding or _in_memory_of(array, replicated) for array, sharding in pairs]

    def replicated(self, shardings: Sequence[Spread]) -> NamedSharding | None:
        """Where small results go when the state has these shardings."""
        for sharding in shardings:
            if isinstance(sharding, NamedSharding):
                return NamedSharding(sharding.mesh, PartitionSpec())
        return None

    def chunk(self, chunk: Chunk) -> Chunk:
        """A chunk, placed."""
        moved = {}
        for leaf in chunk.leaves:
            if id(leaf) in self._moved:
                moved[id(leaf)] = self._moved[id(leaf)]
            else:
                moved[id(leaf)] = leaf, self._beside_model(leaf)
        self._moved = {key: (leaf, copy) for key, (leaf, copy) in moved.items() if copy is not leaf}
        return chunk._replace(leaves=[moved[id(leaf)][1] for leaf in chunk.leaves])

    def _beside_model(self, leaf: Array) -> Array:
        """Data in a form that JAX can use with the model, without a transfer for each call."""
        if isinstance(leaf, np.ndarray) and jax.default_backend() != "cpu":  # A call has many launches there.
            return jax.device_put(leaf, self.device)
        if not isinstance(leaf, jax.Array) or leaf.sharding.num_devices > 1:
            return leaf
        if leaf.sharding.device_set == self._devices:
            return leaf
        if self.device is not None:
            return jax.device_put(leaf, self.device)
        if leaf.committed:  # It would clash with the model's devices, or draw the model to its own.
            return through_host(leaf, jax.device_put)
        return leaf

    def local(self, chunk: Chunk) -> Chunk:
        """Undoes `chunk`, for a member that takes a step by itself."""
        return chunk

    def final(self, array: jax.Array) -> jax.Array:
        """One array of the state, as the model gets it back."""
        return array


class OnMesh(Placement):
    """Splits each batch over a mesh, and the state too under "fsdp"."""

    def __init__(self, mesh: Mesh, shard: str):
        if not isinstance(mesh, Mesh):
            raise BadTypeError(f"mesh must be a jax.sharding.Mesh, as from jax.make_mesh; got {mesh!r}.")
        super().__init__()
        self._ways = explicit.ways_for(mesh)
        # With Explicit axes, every layer would have to say how its output is sharded.
        self.mesh = Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))
        self.splits_state = shard == "fsdp"
        # Split weights keep Auto axes so that any layer can be called, unless the user works in their mesh.
        in_context = jax.sharding.get_abstract_mesh() == mesh.abstract_mesh
        self._final_mesh = mesh if shard == "data" or in_context else self.mesh
        self.is_shared = mesh.is_multi_process

    @contextlib.contextmanager
    def _in_mesh(self) -> Iterator[None]:
        with jax.set_mesh(self.mesh), explicit.calling(self._ways[0]):
            yield

    def context(self) -> contextlib.AbstractContextManager[Any]:
        return self._in_mesh()

    def traced(self, trace: Callable[[], Result]) -> Result:
        """Only a trace can tell whether the user's code needs Explicit axes, so each way is tried."""
        errors = []
        for _ in self._ways:
            try:
                return super().traced(trace)
            except Exception as error:  # JAX has no one class for errors about axes.
                errors.append(error)
                self._ways = [*self._ways[1:], self._ways[0]]
        first, last = errors[0], errors[-1]
        if repr(last) != repr(first):
            first.add_note(f"With the mesh's axes taken in another way, it fails too: {last!r}")
        raise first

    def final(self, array: jax.Array) -> jax.Array:
        if self._final_mesh == self.mesh or not isinstance(array.sharding, NamedSharding):
            return array
        return put(array, _in_memory_of(array, NamedSharding(self._final_mesh, array.sharding.spec)))

    def _split(self, axis: int | None) -> NamedSharding:
        """The sharding that splits one axis over all devices, or none."""
        if axis is None:
            return NamedSharding(self.mesh, PartitionSpec())
        return NamedSharding(self.mesh, PartitionSpec(*[None] * axis, self.mesh.axis_names))

    def state(self, arrays: Sequence[Array], stacked: Collection[int] = ()) -> list[Spread]:
        return [
            _in_memory_of(array, self._state(array, is_stacked=number in stacked))
            for number, array in enumerate(arrays)
        ]

    def _state(self, array: Array, is_stacked: bool) -> NamedSharding:
        own = spread_of(array)
        if (
            isinstance(own, NamedSharding)
            and not own.is_fully_replicated
            and own.mesh.shape == self.mesh.shape
        ):
            return NamedSharding(self.mesh, own.spec)  # The user has split it.
        shape = np.shape(array)
        if not self.splits_state or not math.prod(shape):
            return self._split(None)
        # The last axis that divides: the same choice for a parameter, its pack and its stacked moments.
        first_axis = 1 if is_stacked else 0
        axes = [axis for axis in range(first_axis, len(shape)) if shape[axis] % self.mesh.size == 0]
        return self._split(max(axes, default=None))

    def chunk(self, chunk: Chunk) -> Chunk:
        return chunk._replace(leaves=list(map(self._batches, chunk.leaves)))

    def _batches(self, leaf: Array) -> Array:
        # A batch that does not divide is computed whole on every device: padding would change statistics.
        divides = leaf.ndim > 1 and leaf.shape[1] % self.mesh.size == 0 and leaf.size
        return put(leaf, self._split(1 if divides else None))


class AcrossMembers(OnMesh):
    """Splits the members of an ensemble over a mesh. Every device sees the whole batch."""

    def __init__(self, mesh: Mesh | None):
        if mesh is None:
            mesh = Mesh(np.array(jax.devices()), ("members",))
        super().__init__(mesh, "data")
        self.members_multiple = self.mesh.size
        self._ways = [None]  # A member sees no mesh.

    def _state(self, array: Array, is_stacked: bool) -> NamedSharding:
        return self._split(0)

    def context(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def _batches(self, leaf: Array) -> Array:
        return put(leaf, self._split(None))

    def local(self, chunk: Chunk) -> Chunk:
        return chunk._replace(leaves=[through_host(leaf, jax.device_put) for leaf in chunk.leaves])


def require_same_everywhere(chunk: Chunk) -> None:
    """Raises unless every process has these batches."""
    plain = [leaf[: chunk.steps] for leaf in chunk.leaves if isinstance(leaf, np.ndarray)]
    digest = np.uint32(zlib.crc32(b"".join(leaf.tobytes() for leaf in plain)))
    try:
        multihost_utils.assert_equal(digest)
    except AssertionError:
        raise BadValueError(
            f"process {jax.process_index()} has other batches than the rest. "
            "Every process passes the same whole data and seed, and fit gives each device its share."
        ) from None


def _in_memory_of(array: Array, sharding: NamedSharding) -> NamedSharding:
    """`sharding`, in the host's memory if the user has put the array there."""
    if isinstance(array, jax.Array) and is_on_host(array) and array.sharding.memory_kind:
        return sharding.with_memory_kind(array.sharding.memory_kind)
    return sharding
