"""From a DataFrame to a test score, with early stopping, beside scikit-learn's MLP."""

from pathlib import Path

import optax
from flax import nnx
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

import layerseq as ls

x, y = load_breast_cancer(return_X_y=True, as_frame=True)
x, x_test, y, y_test = train_test_split(x, y, stratify=y, random_state=0)
x, x_test = ((frame - x.mean()) / x.std() for frame in (x, x_test))
x_train, x_val, y_train, y_val = train_test_split(x, y, test_size=0.2, stratify=y, random_state=0)


def loss_fn(model, x, y):
    logits = model(x)[:, 0]
    return optax.sigmoid_binary_cross_entropy(logits, y).mean(), {"accuracy": ((logits > 0) == y).mean()}


model = ls.mlp([30, 100, 1], dropout=0.2, rngs=nnx.Rngs(0))
options = {"epochs": 200, "batch_size": 32, "validation": (x_val, y_val), "callbacks": [ls.EarlyStopping()]}
history = ls.fit(model, loss_fn, (x_train, y_train), optax.adam(1e-3), **options)
ours = ((ls.predict(model, x_test)[:, 0] > 0) == y_test).mean()
theirs = MLPClassifier(max_iter=1000, random_state=0).fit(x, y).score(x_test, y_test)
print(f"test accuracy after {len(history['val_loss'])} epochs")
print(f"layerseq: {ours:.1%}\nscikit-learn: {theirs:.1%}")
Path("out").mkdir(exist_ok=True)
history.plot("out/tabular.png")
