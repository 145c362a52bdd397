"""What the examples share: options, the digits data, and saving a plot."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split


def parser(description):
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--short", action="store_true", help="a quick run, with a rougher result")
    options.add_argument("--out", type=Path, default=Path("out"), help="where files go (default: out)")
    return options


def digits():
    """scikit-learn's copy of the UCI handwritten digits, as a training and a test pair."""
    x, y = load_digits(return_X_y=True)
    x_train, x_test, y_train, y_test = train_test_split(x / 16, y, test_size=0.25, stratify=y, random_state=0)
    return (x_train, y_train), (x_test, y_test)


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def accuracy(logits, labels):
    return (logits.argmax(-1) == labels).mean()


def loss_fn(model, x, y):
    logits = model(x)
    return cross_entropy(logits, y), {"accuracy": accuracy(logits, y)}


def sine_with_a_gap(count):
    """Noisy points of sin(3x), with none between -0.4 and 0.4."""
    random = np.random.default_rng(0)
    x = random.uniform(0.4, 1.4, (count, 1)) * random.choice([-1, 1], (count, 1))
    return x, np.sin(3 * x) + random.normal(0, 0.1, x.shape)


def plot_losses(axes, history, title):
    epochs = np.arange(1, len(history["val_loss"]) + 1)
    axes.semilogy(epochs, history["loss"].reshape(len(epochs), -1).mean(1), label="training, mean of steps")
    axes.semilogy(epochs, history["val_loss"], label="test")
    axes.set(xlabel="epoch", ylabel="cross-entropy", title=title)
    axes.legend(loc="lower left")


def plot_band(axes, grid, mean, deviation):
    grid, mean, deviation = map(np.ravel, (grid, mean, deviation))
    axes.plot(grid, mean, label="mean")
    axes.fill_between(grid, mean - 2 * deviation, mean + 2 * deviation, alpha=0.25, label="2 deviations")


def save_plot(figure, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.tight_layout()
    figure.savefig(path, dpi=110)
    plt.close(figure)
    print(f"plot saved to {path}")
