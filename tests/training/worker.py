"""One process of a training run: worker.py FOLDER KILL_AT [PORT RANK]."""

import os
import signal
import sys
import traceback
from pathlib import Path

import jax
import numpy as np
import optax

import layerseq as ls
from tests.helpers import Block, arrays, batch_norm, blocks, square

X = np.random.default_rng(0).normal(size=(19, 8))


def train(folder, kill_at=None, x=X, **options):
    def kill(epoch, model, history):
        print(f"epoch {epoch}", flush=True)
        if epoch == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    model = blocks(4, width=8, dropout=0.2, norm=batch_norm)
    optimizer = ls.Optimizer(model, optax.adam(optax.linear_schedule(0.01, 0.001, 12), eps=1e-3))
    checkpoint = Path(folder) / "run.safetensors"
    options |= {"epochs": 4, "batch_size": 8, "validation": (x[:8],)}
    history = ls.fit(model, square, (x,), optimizer, callbacks=[kill], checkpoint=checkpoint, **options)
    return model, history


def result(model, history):
    return arrays(model), dict(history)


if __name__ == "__main__":
    folder, kill_at, *cluster = sys.argv[1:]
    options = {}
    if cluster:
        port, rank = map(int, cluster)
        jax.config.update("jax_num_cpu_devices", 2)
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address,
            2,
            rank,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
            heartbeat_timeout_seconds=10,
            shutdown_timeout_seconds=10,
        )
        # After an error, JAX's own exit would wait for the other process until those times are over.
        sys.excepthook = lambda *error: (traceback.print_exception(*error), os._exit(1))
        options = {"mesh": jax.make_mesh((4,), ("data",)), "shard": "fsdp", "progress": True}
    model, history = train(folder, int(kill_at), **options)
    if cluster:
        tangent = ls.jit(ls.grad(square))(model, X[:8])
        print(
            "finite:", all(row.finite is not False for row in ls.summary(model, X[:8], tangent=tangent).rows)
        )
        print("first not finite:", ls.first_nonfinite(model, X[:8] * np.nan))
        if rank == 0:
            alone = ls.load(Path(folder) / "run.safetensors", allow=[Block], tx=optax.adam(lambda step: 0.0))
            print("loaded alone:", len(alone["model"]))
        members = [blocks(1, seed, width=8) for seed in range(3)]
        ls.fit_ensemble(members, square, (X,), optax.sgd(0.1), method="parallel")
        ls.save(Path(folder) / "members.safetensors", [ls.parameters(member) for member in members])
        try:
            ls.fit(blocks(1, width=8), square, (X + rank,), optax.sgd(0.1), mesh=options["mesh"])
        except ValueError as error:
            print(error)
