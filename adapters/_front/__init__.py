"""The parts that `Model` and `Ensemble` are made of."""
