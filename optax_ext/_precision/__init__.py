"""Training in half precision: master weights, stochastic rounding and loss scaling."""
