"""`DistributedOptimizer`, its mixin for each optimizer family, and the steps that `fit` runs."""
