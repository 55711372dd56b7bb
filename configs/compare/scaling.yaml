# Why scaling matters: the same descent, with no preconditioner, on three sets of features.
# All three have the same optimum. Only the orthonormal ones reach it in a few passes at every degree.
name: scaling
data:
  synthetic: {function: ishigami, rows: 5e4, noise: 0.1}
  validation: 0.2
train:
  precondition: none
  epochs: 200
sweep:
  model.degree: [4, 7, 10]
  model.scaling: [none, standard, orthonormal]
