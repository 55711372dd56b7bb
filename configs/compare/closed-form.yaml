# Descent against the closed form, as rows and terms grow: 45, 165 and 495 terms.
# The closed form costs rows × terms², and descent a few times rows × terms.
name: closed-form
device: cpu
inference: false
data:
  synthetic: {function: friedman, inputs: 8, noise: 1.0}
sweep:
  data.synthetic.rows: [1e4, 1e5, 1e6]
  model.degree: [2, 3, 4]
  solver: [descent, closed-form]
