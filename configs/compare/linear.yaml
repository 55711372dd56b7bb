# A straight line against polynomials, on x³ + 2x² - 3x + 5 plus noise of 0.05.
# The line misses the shape; the cubic gets down to the noise, and further powers add nothing.
name: linear
data:
  synthetic: {function: cubic, rows: 2000, noise: 0.05}
  validation: 0.25
sweep:
  model.degree: [1, 2, 3, 4]
