"""scikit-learn estimators for a module from any JAX framework."""

try:
    import cloudpickle  # noqa: F401
    import sklearn  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"adapters.sklearn needs scikit-learn and cloudpickle, but: {error}. "
        'Install it with: pip install "jax-adapters[sklearn]"'
    ) from error

from adapters.sklearn._classifier import Classifier
from adapters.sklearn._regressor import Regressor

__all__ = ["Classifier", "Regressor"]
