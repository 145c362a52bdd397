"""The compiler's door. Nothing outside this folder imports from any file behind it.

The compiler runs Python on tracers, finds the loops in that trace, and compiles it. It knows modules,
Variables and jaxprs. It knows nothing of tangents or of Optax, and never changes a result.

To compile and run:

- `jit`, `hold`: the public functions of those names.
- `Loop`: traces a step, repeats it over many batches in one call, keeps the result and gives it back.
- `Chunk`: the batches for such a call.
- `Placement`: the devices on which a loop puts state and batches.
- `Follower`: the base of an optimizer. It is asked to follow edits of its model before each new trace.
- `current_value`, `set_current_value`: read and write a Variable, even while a loop or `hold` has its array.

To work on all that some code can reach:

- `Graph`: those objects and their arrays. It can copy them, name them, and put them back as they were.
- `Loan`: a block in which they hold other arrays. Whatever it does to them is undone.

To write code that may be traced:

- `Fold`: marks a loop over layers, so that it can become a scan, and applies `remat`.
- `switch`: runs one of some branches that may change state, by a traced index.
- `Differentiation`: a call as a pure function of some Variables, for JAX's transforms.
- `stack`, `unstack`: join rows and split packs. In a trace, that costs nothing for rows of one pack.
- `Layout`: does the same for a list of arrays, of which some are such rows.

To look at a trace:

- `Tokens`: gives equal keys to equations that do the same.
- `find_loops`: the loops in a call, each a `FoundLoop` of `Step`s, with the reason if it is no scan.
"""

from layerseq.compiler.branching import switch
from layerseq.compiler.differentiation import Differentiation
from layerseq.compiler.fold import Fold, find_loops
from layerseq.compiler.graph.graph import Graph
from layerseq.compiler.graph.loan import Loan
from layerseq.compiler.loop.chunk import Chunk
from layerseq.compiler.loop.loop import Loop
from layerseq.compiler.loop.placement import Placement
from layerseq.compiler.packs.layout import Layout
from layerseq.compiler.packs.rows import stack, unstack
from layerseq.compiler.rolling.planner import FoundLoop
from layerseq.compiler.rolling.plans import Step
from layerseq.compiler.rolling.tokens import Tokens
from layerseq.compiler.runtime.follower import Follower
from layerseq.compiler.runtime.hold import hold
from layerseq.compiler.runtime.holding import current_value, set_current_value
from layerseq.compiler.runtime.jit import jit

__all__ = [
    "Chunk",
    "Differentiation",
    "Fold",
    "Follower",
    "FoundLoop",
    "Graph",
    "Layout",
    "Loan",
    "Loop",
    "Placement",
    "Step",
    "Tokens",
    "current_value",
    "find_loops",
    "hold",
    "jit",
    "set_current_value",
    "stack",
    "switch",
    "unstack",
]
