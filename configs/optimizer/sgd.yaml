# Stochastic gradient descent with momentum.
name: sgd
