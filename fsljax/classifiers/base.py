"""The classifier interface: adapt once to a support set, then score any number of queries."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

import flax.linen as nn
import jax
import numpy as np
from jaxtyping import Array, Float

from fsljax.classifiers.episode import Logits
from fsljax.errors import UserError, get_entry
from fsljax.fields import UNBOUNDED, Fields, get_declared_fields

State = tuple[Any, ...]
Inputs = Float[Array | np.ndarray, "_ ..."]  # one row per image


def _static(default: Any = dataclasses.MISSING) -> Any:
    return dataclasses.field(default=default, metadata={"static": True})


def _identity(features: Any) -> Any:
    return features


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Classifier:
    """A few-shot classifier, as a pytree that compiled code can take as an argument.

    Attributes:
        logits: `(*state, queries) -> logits`. Further parameters with defaults are hyperparameters.
        transductive: Whether a query's logits depend on the other queries.
        temperature: The divisor of the logits that calibration starts from.
        fit: `(support, labels) -> state`. Without it, the state is `(support, labels)`.
        reads: "vectors" for pooled or tuned features, or "maps" for the output of `Head.encode`.
        pool: Reduces its inputs to one vector per image.
        pairwise: Whether its memory grows with the number of query-support pairs.
        settings: The hyperparameters that differ from their defaults.
        network: For a learnt head. `logits` and `fit` then take the network and `variables` first.
        variables: The variables of `network`.
    """

    logits: Callable[..., Logits] = _static()
    transductive: bool = _static()
    temperature: float = _static(1.0)
    fit: Callable[..., State] | None = _static(None)
    reads: str = _static("vectors")
    pool: Callable[[Any], Any] = _static(_identity)
    pairwise: bool = _static(False)
    settings: tuple[tuple[str, Any], ...] = _static(())
    network: nn.Module | None = _static(None)
    variables: Any = None

    @property
    def hyperparameters(self) -> Fields:
        fit_fields = get_declared_fields(self.fit, limits=UNBOUNDED) if self.fit else {}
        return get_declared_fields(self.logits, limits=UNBOUNDED) | fit_fields

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        """Return a copy with the hyperparameters in `settings`, whose values may be text."""
        if settings and not self.hyperparameters:
            raise UserError(f"This classifier has no hyperparameters, so it takes no {', '.join(settings)}.")
        values = dict(self.settings)
        for name, value in settings.items():
            field = get_entry("hyperparameter", name, self.hyperparameters)
            values[name] = field.parse(name, value)
            field.check(name, values[name])
        return dataclasses.replace(self, settings=tuple(sorted(values.items())))

    @jax.jit
    def adapt(self, support: Inputs, labels: Inputs) -> State:
        """Return the state for a support set with one-hot `labels`."""
        return self._call_with_settings(self.fit, support, labels) if self.fit else (support, labels)

    @jax.jit
    def predict(self, state: State, queries: Inputs) -> Logits:
        """Return the logits of `queries`, given the `state` from `adapt`."""
        return self._call_with_settings(self.logits, *state, queries)

    def __call__(self, support: Inputs, labels: Inputs, queries: Inputs) -> Logits:
        logits = self.predict(self.adapt(support, labels), queries)
        if logits.shape != (len(queries), labels.shape[1]):
            raise UserError(
                f"A classifier must return logits of shape [queries, way] = {[len(queries), labels.shape[1]]}, but "
                f"{getattr(self.logits, '__name__', self.logits)} returned {list(logits.shape)}."
            )
        return logits

    def _call_with_settings(self, function: Callable[..., Any], *arguments: Any) -> Any:
        settings = {name: value for name, value in self.settings if name in get_declared_fields(function)}
        if self.network:
            return function(self.network, self.variables, *arguments, **settings)
        # Centring subtracts nearly equal products, whose inputs an accelerator would round to 10 bits or fewer.
        with jax.default_matmul_precision("highest"):
            return function(*arguments, **settings)
