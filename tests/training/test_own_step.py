"""`fit(train_step=)` equals the same steps in a plain loop, and obeys the three laws of runs."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import layerseq as ls
from tests.helpers import assert_close, assert_same_bits, blocks, inputs, linear, square

X = np.asarray(inputs(12, 4))
BATCHES = {"batch_size": 4, "shuffle": False}
TX = optax.adam(0.01, eps=1e-3)


class Gan(nnx.Module):
    def __init__(self, pack="auto"):
        self.generator = blocks(4, pack=pack, dropout=0.1)
        self.critic = ls.Sequential(linear(1), jnp.tanh, linear(2, 4, 1))


def generator_loss(model, noise):
    return nnx.softplus(-model.critic(model.generator(noise))).mean()


def gan_step(model, optimizers, real, *, step):
    def critic_loss(critic, fake):
        return (nnx.softplus(-critic(real)) + nnx.softplus(critic(fake))).mean()

    noise = jax.random.normal(jax.random.key(step), real.shape)
    for _ in range(2):
        optimizers[1].update(model.critic, ls.grad(critic_loss)(model.critic, model.generator(noise)))
    loss, tangent = ls.value_and_grad(generator_loss)(model, noise)
    optimizers[0].update(model, tangent)
    return loss, {"step": step}


def gan(pack="auto", tx=TX):
    model = Gan(pack)
    return model, (ls.Optimizer(model.generator, TX, ema=0.5), ls.Optimizer(model.critic, tx))


def sam_step(model, optimizer, x, *, step):
    loss, tangent = ls.value_and_grad(square, update_state=False)(model, x)
    ascent, weights = 0.05 * tangent / tangent.norm(), ls.parameters(model)
    ls.move(model, ascent)
    tangent = ls.grad(square)(model, x)
    ls.assign(model, weights, strict=False)
    optimizer.update(model, tangent)
    return loss, {"step": step}


def sam(pack="auto"):
    model = blocks(4, pack=pack, dropout=0.1)
    return model, ls.Optimizer(model, TX)


RUNS = pytest.mark.parametrize(
    ("build", "train_step", "loss_fn"),
    [(gan, gan_step, generator_loss), (sam, sam_step, square)],
    ids=["GAN", "SAM"],
)


def fit(pair, train_step, loss_fn=None, **options):
    return ls.fit(pair[0], loss_fn, (X,), pair[1], train_step=train_step, **BATCHES, **options)


def state_of(pair):
    model, optimizers = pair
    return [
        nnx.state(each) for each in (model, *(optimizers if isinstance(optimizers, tuple) else [optimizers]))
    ]


@RUNS
@pytest.mark.parametrize("compiled", [lambda step: step, ls.jit], ids=["plain", "ls.jit"])
def test_it_equals_a_plain_loop(build, train_step, loss_fn, compiled):
    ours, plain = build(pack=True), build(pack=False)
    history = fit(ours, compiled(train_step), epochs=2)
    losses = [train_step(*plain, X[n % 3 * 4 :][:4], step=n)[0] for n in range(6)]
    assert_close(history["loss"], np.array(losses))
    assert history["step"].tolist() == list(range(6))
    assert_close(state_of(ours), state_of(plain))


@RUNS
def test_short_calls_equal_a_long_one_also_through_a_file(build, train_step, loss_fn, tmp_path):
    long, short = build(), build()
    expected = fit(long, train_step, steps=7)
    steps = [fit(short, train_step, steps=count)["step"] for count in (2, 2)]
    ls.save(tmp_path / "pair", short)
    short = ls.load(tmp_path / "pair", into=build())
    steps.append(fit(short, train_step, steps=3)["step"])
    assert np.concatenate(steps).tolist() == expected["step"].tolist()
    assert_same_bits(state_of(short), state_of(long))


@RUNS
def test_a_resumed_run_equals_an_unbroken_one_with_another_pack(build, train_step, loss_fn, tmp_path):
    def interrupt(epoch, model, history):
        if epoch == 1:
            raise KeyboardInterrupt

    whole, resumed = build(), build(pack=False)
    options = {"epochs": 3, "validation": (X[:5],)}
    expected = fit(whole, train_step, loss_fn, **options)
    with pytest.raises(KeyboardInterrupt):
        fit(
            build(pack=True),
            train_step,
            loss_fn,
            checkpoint=tmp_path / "run",
            callbacks=[interrupt],
            **options,
        )
    history = fit(resumed, train_step, loss_fn, checkpoint=tmp_path / "run", **options)
    assert_close(dict(history), dict(expected))
    assert_close(state_of(resumed), state_of(whole))


@RUNS
def test_early_stopping_gives_the_state_of_a_shorter_run(build, train_step, loss_fn):
    def score(epoch, model, history):
        history.log("error", abs(epoch - 1))

    stopped, short = build(), build()
    fit(stopped, train_step, epochs=9, callbacks=[score, ls.EarlyStopping("error", patience=2)])
    fit(short, train_step, epochs=2)
    assert_same_bits(state_of(stopped), state_of(short))
    assert fit(stopped, train_step, steps=1)["step"].tolist() == [6]


def test_validation_uses_the_loss_and_each_optimizers_average():
    model, optimizers = pair = gan()
    history = fit(pair, gan_step, generator_loss, validation=(X[:4],))
    averaged = optimizers[0].averaged(model)
    averaged.eval()
    assert_close(np.float32(history["val_loss"][0]), generator_loss(averaged, X[:4]))


def test_another_step_optimizer_or_validation_loss_is_another_run(tmp_path):
    def with_more_noise(model, optimizers, real, *, step):
        return gan_step(model, optimizers, real + 0.1, step=step)

    options = {"validation": (X[:4],), "checkpoint": tmp_path / "run"}
    fit(gan(), gan_step, generator_loss, **options)
    with pytest.raises(ls.CheckpointError, match=r"train_step.*more operations"):
        fit(gan(), with_more_noise, generator_loss, epochs=2, **options)
    with pytest.raises(ls.CheckpointError, match="validation loss"):
        fit(gan(), gan_step, lambda model, x: square(model.critic, x), epochs=2, **options)
    with pytest.raises(ls.CheckpointError, match="optimizer 1"):
        fit(gan(tx=optax.adam(0.02, eps=1e-3)), gan_step, generator_loss, epochs=2, **options)


def test_a_callback_may_edit_a_part_before_a_save(tmp_path):
    def deepen(epoch, model, history):
        if not epoch:
            model.critic.insert(0, linear(7))

    whole, path = gan(), tmp_path / "run"
    fit(whole, gan_step, epochs=3, callbacks=[deepen])
    fit(gan(), gan_step, epochs=1, callbacks=[deepen], checkpoint=path)
    saved = ls.load(path, allow=[Gan, type(whole[0].generator[0])], tx=TX)
    fit((saved["model"], saved["optimizer"]), gan_step, epochs=3, checkpoint=path)
    assert_close(saved["model"], whole[0])


def test_a_finished_run_goes_on_from_its_last_model_when_the_best_had_other_layers(tmp_path):
    def deepen(epoch, model, history):
        history.log("error", epoch if epoch < 3 else -1)
        if epoch == 1:
            model.critic.insert(0, linear(7))

    def run(pair, epochs, **options):
        fit(pair, gan_step, epochs=epochs, callbacks=[deepen, ls.EarlyStopping("error")], **options)
        return pair

    run(gan(), 3, checkpoint=tmp_path / "run")
    assert_close(state_of(run(gan(), 4, checkpoint=tmp_path / "run")), state_of(run(gan(), 4)))


def test_an_ensemble_equals_its_members_alone():
    members, alone = [gan(), gan()], gan()
    models, optimizers = zip(*members, strict=True)
    options = {"train_step": gan_step, "validation": (X,), **BATCHES}
    histories = ls.fit_ensemble(models, generator_loss, (X,), optimizers, **options)
    assert_close(dict(histories[1]), dict(fit(alone, gan_step, generator_loss, validation=(X,))))
    assert_close(state_of(members[1]), state_of(alone))


@pytest.mark.devices(2)
def test_a_mesh_changes_no_result():
    spread, alone = gan(), gan()
    fit(spread, gan_step, mesh=jax.make_mesh((2,), ("data",)), shard="fsdp")
    fit(alone, gan_step)
    assert_close(state_of(spread), state_of(alone))


def test_the_key_is_that_of_a_loss_and_a_step_needs_no_update():
    def loss_fn(model, x, *, key):
        return square(model, x + jax.random.normal(key, x.shape))

    def by_hand(model, optimizer, x, *, key):
        loss, tangent = ls.value_and_grad(loss_fn)(model, x, key=key)
        ls.move(model, -0.1 * tangent)
        return loss

    ours, built_in = linear(), linear()
    fit((ours, optax.identity()), by_hand, epochs=2)
    fit((built_in, optax.sgd(0.1)), None, loss_fn, epochs=2)
    assert_close(ours, built_in)


def test_a_step_that_diverges_is_not_applied():
    pair, expected, x = gan(), gan(), X.copy()
    x[9] = np.nan
    with pytest.raises(ls.DivergenceError, match=r"step 2.*'critic/0/bias'.*batch itself"):
        ls.fit(pair[0], None, (x,), pair[1], train_step=gan_step, **BATCHES)
    fit(expected, gan_step, steps=2)
    assert_same_bits(state_of(pair), state_of(expected))


@pytest.mark.parametrize("kind", [ls.Optimizer, lambda model, tx: nnx.Optimizer(model, tx, wrt=nnx.Param)])
def test_an_optimizer_that_fit_was_not_given_is_refused(kind):
    model, (given, _) = gan()
    other = kind(model.critic, optax.sgd(0.1))
    before = nnx.state(nnx.clone(model))

    def step(model, optimizer, x):
        other.update(model.critic, nnx.grad(square)(model.critic, x))
        return 0.0

    with pytest.raises(ls.UsageError, match="optimizer that fit was not given"):
        fit((model, given), step)
    assert_same_bits(model, before)


def test_an_update_that_jaxs_cond_drops_is_refused_and_flaxs_cond_works():
    def update(network, optimizer):
        optimizer.update(network, ls.grad(square)(network, X))

    def step_with(cond):
        def train_step(model, optimizers, x, *, step):
            update(model[0], optimizers[0])
            cond(step % 2 == 0, update, lambda *_: None, model[1], optimizers[1])
            return 0.0

        return train_step

    model = ls.Sequential(linear(0), linear(1))
    pair = model, tuple(ls.Optimizer(part, TX) for part in model)
    with pytest.raises(ValueError, match=r"no parameter of optimizer 1.*nnx\.cond"):
        fit(pair, step_with(jax.lax.cond))
    fit(pair, step_with(nnx.cond))
    assert [each.state_of("bias")["0/count"] for each in pair[1]] == [3, 2]


def test_each_optimizer_may_train_on_batches_of_its_own_or_be_frozen():
    def step(model, optimizers, x, task):
        loss, tangent = ls.value_and_grad(square)(model[task], x)
        optimizers["abc".index(task)].update(model[task], tangent)
        return loss

    model = ls.Sequential({name: linear() for name in "abc"})
    optimizers = tuple(ls.Optimizer(part, TX) for part in model)
    ls.freeze(model["c"])
    ls.fit(model, None, [(X, "a"), (X, "b")], optimizers, train_step=step)
    assert [each.state_of("bias")["0/count"] for each in optimizers] == [1, 1, 0]


def test_an_optimizer_that_lives_within_a_step_is_fine():
    def reptile(model, optimizer, x):
        learner = nnx.clone(model)
        inner = ls.Optimizer(learner, optax.sgd(0.1))
        inner.update(learner, ls.grad(square)(learner, x))
        optimizer.update(model, ls.Tangent.like(model, ls.parameters(model)) - ls.parameters(learner))
        return square(model, x)

    ours, plain = linear(), linear()
    fit((ours, optax.sgd(0.5)), reptile)
    fit((plain, optax.sgd(0.05)), None, square)
    assert_close(ours, plain)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"train_step": None, "loss_fn": square}, "several with a train_step"),
        ({"train_step": None}, "loss_fn must be a function"),
        ({"train_step": 3}, "train_step must be a function"),
        ({"validation": (X,)}, "validation needs a loss_fn"),
        ({"watch": ls.layer_stats}, "watch needs the gradient"),
        ({"train_step": lambda model, optimizers, x: None}, "must return its loss"),
        ({"train_step": lambda model, optimizers, x: x.sum()}, "changes no parameter"),
    ],
)
def test_bad_arguments_are_refused(options, words):
    with pytest.raises(ls.LayerseqError, match=words):
        fit(gan(), **{"train_step": gan_step} | options)
