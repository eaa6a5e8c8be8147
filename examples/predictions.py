"""Compares the predictions of several runs of a language model."""

import jax
import jax.numpy as jnp
import optax


def compare_logits(runs: dict[str, jax.Array], tokens: jax.Array) -> dict[str, jax.Array]:
    """Prints how far each run is from the one called "float32". Returns each run's next tokens."""
    exact = runs["float32"]
    print(f"{'':8}{'loss':>8}{'same next token':>18}{'KL from float32':>18}")
    for name, logits in runs.items():
        losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:])
        agreement = jnp.mean(logits.argmax(-1) == exact.argmax(-1))
        divergence = optax.kl_divergence(jax.nn.log_softmax(logits), jax.nn.softmax(exact))
        print(f"{name:8}{losses.mean():8.3f}{agreement:18.1%}{divergence.mean():18.5f}")
    return {name: logits.argmax(-1) for name, logits in runs.items()}
