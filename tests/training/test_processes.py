import shutil
import signal
import socket

import jax
import optax
import pytest

import layerseq as ls
from tests.helpers import Block, assert_close, assert_same_bits, blocks, inputs, linear, square, start_python
from tests.training import worker


def finish(*processes):
    try:
        return [(process.communicate(timeout=240)[0], process.returncode) for process in processes]
    finally:
        for process in processes:
            process.kill()


def test_a_killed_run_resumes_with_the_bits_of_an_unbroken_one(tmp_path, capsys):
    ((output, code),) = finish(start_python(worker.__file__, tmp_path / "a", 2))
    assert code == -signal.SIGKILL, output
    resumed = worker.train(tmp_path / "a")
    assert capsys.readouterr().out == "epoch 2\nepoch 3\n"
    assert_same_bits(worker.result(*resumed), worker.result(*worker.train(tmp_path / "b")))


def test_a_checkpoint_of_another_run_is_refused(tmp_path):
    worker.train(tmp_path)
    with pytest.raises(ls.CheckpointError, match="its seed was 0, and this call's is 1"):
        worker.train(tmp_path, seed=1)
    ls.save(tmp_path / "run.safetensors", linear())
    with pytest.raises(ls.CheckpointError, match="fit did not write it"):
        worker.train(tmp_path)


def test_a_run_whose_callback_edits_the_model_resumes_from_the_loaded_model(tmp_path):
    def train(name, epochs, model, optimizer):
        def prune(epoch, *_):
            if epoch == 0:
                del model[1]

        options = {"epochs": epochs, "batch_size": 4, "callbacks": [prune], "checkpoint": tmp_path / name}
        return ls.fit(model, square, (inputs(8, 4),), optimizer, **options)["loss"], ls.parameters(model)

    def fresh():
        model = blocks(5)
        return model, ls.Optimizer(model, optax.adam(0.01))

    train("a", 2, *fresh())
    with pytest.raises(ls.StructureError, match="the file has 4 layers, but the target has 5"):
        train("a", 4, *fresh())
    saved = ls.load(tmp_path / "a", allow=[Block], tx=optax.adam(0.01))
    assert_same_bits(train("a", 4, saved["model"], saved["optimizer"]), train("b", 4, *fresh()))


def cluster(folder, kill_at):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return finish(
        *(start_python(worker.__file__, folder, epoch, port, rank) for rank, epoch in enumerate(kill_at))
    )


@pytest.mark.cpu("its processes have virtual CPU devices, joined by Gloo")
def test_two_processes_survive_a_kill_and_equal_one_device(tmp_path):
    (output, survivor), (_, killed) = cluster(tmp_path / "a", (-1, 2))
    assert killed == -signal.SIGKILL, output
    assert survivor != 0
    shutil.copytree(tmp_path / "a", tmp_path / "b")

    (first, code), (second, other_code) = cluster(tmp_path / "a", (-1, -1))
    assert code == other_code == 0, first + second
    assert "epoch 1" not in first
    assert "12/12" in first
    assert "12/12" not in second
    assert all(line in first for line in ("finite: True", "first not finite: 0/linear", "loaded alone: 4"))
    assert "has other batches than the rest" in second
    assert len(list((tmp_path / "a").glob("run.safetensors.shards-*"))) == 1

    expected = worker.result(*worker.train(tmp_path / "c"))
    assert_close(worker.result(*worker.train(tmp_path / "a")), expected, 1e-4)
    three = jax.sharding.Mesh(jax.devices()[:3], ("data",))
    assert_close(worker.result(*worker.train(tmp_path / "b", mesh=three)), expected, 1e-4)
    member = blocks(1, 2, width=8)
    ls.fit(member, square, (worker.X,), optax.sgd(0.1))
    assert_close(ls.load(tmp_path / "a" / "members.safetensors")[2], ls.parameters(member))
