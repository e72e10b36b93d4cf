"""Training-free classifiers of feature vectors, one per file.

Labels are one-hot, so classes may differ in size. An inductive classifier ignores a support row whose label is zero.
"""

from collections.abc import Callable

from fsljax.classifiers import centred_ridge, debiased_ridge, linear, logistic, prototype, ridge
from fsljax.classifiers.base import Classifier, State
from fsljax.classifiers.bd_cspn import bd_cspn
from fsljax.classifiers.episode import Logits
from fsljax.classifiers.laplacian_shot import laplacian_shot
from fsljax.classifiers.pt_map import pt_map
from fsljax.classifiers.smoothed_ridge import smoothed_ridge
from fsljax.classifiers.soft_kmeans import soft_kmeans
from fsljax.classifiers.tim import alpha_tim, tim
from fsljax.errors import UserError
from fsljax.registry import Registry

CLASSIFIERS = Registry[Classifier]("classifier")


def register_classifier(
    name: str,
    function: Callable[..., Logits],
    transductive: bool = False,
    *,
    fit: Callable[..., State] | None = None,
    temperature: float = 1.0,
) -> None:
    """Make a classifier available to `evaluate`, `predict`, `score`, `review`, `export` and `FewShotClassifier`.

    Args:
        name: What `--classifier` takes.
        function: A pure JAX function `(support[s, d], labels[s, way], queries[q, d]) -> logits[q, way]`. Labels are
            one-hot. Unless the classifier is transductive, it must ignore a support row whose label is all zeros,
            which is how cross-validation holds an image out. Further parameters with defaults are hyperparameters,
            set as `NAME:KEY=VALUE`.
        transductive: Whether a query's logits depend on the other queries.
        fit: An optional `(support, labels) -> tuple` that runs once per support set. `function` then takes the
            tuple's items in place of `support, labels`.
        temperature: The divisor of the logits that calibration starts from.
    """
    if name == "tuned":
        raise UserError("The classifier name 'tuned' is reserved. Register yours under another name.")
    CLASSIFIERS.register(name, Classifier(function, transductive, temperature, fit))


register_classifier("prototype", prototype.compute_logits, fit=prototype.fit, temperature=0.04)
register_classifier("logistic_regression", linear.compute_logits, fit=logistic.fit, temperature=0.25)
register_classifier("ridge_regression", linear.compute_logits, fit=ridge.fit, temperature=0.055)
register_classifier("centred_ridge", centred_ridge.compute_logits, fit=centred_ridge.fit, temperature=0.09)
register_classifier("debiased_ridge", linear.compute_logits, fit=debiased_ridge.fit, temperature=0.1)
register_classifier("smoothed_ridge", smoothed_ridge, transductive=True, temperature=0.15)
register_classifier("soft_kmeans", soft_kmeans, transductive=True)
register_classifier("bd_cspn", bd_cspn, transductive=True, temperature=0.1)
register_classifier("laplacian_shot", laplacian_shot, transductive=True)
# A name ends in "balanced" if its method assumes that every class has the same number of queries.
register_classifier("tim_balanced", tim, transductive=True)
register_classifier("alpha_tim", alpha_tim, transductive=True)
register_classifier("pt_map_balanced", pt_map, transductive=True)
