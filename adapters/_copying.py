"""How a `Model` is deep-copied and pickled."""


class Copying:
    """The part of `Model` that `copy` and `pickle` use."""
