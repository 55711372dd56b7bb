# Train with:    polytorch train THIS_FILE
# Change a key:  polytorch train THIS_FILE model.degree=5
# Only `data` is required.

# name: my-fit              # runs go to <output>/<name>/<number>; by default, this file's name
output: runs                # relative to the folder that you run in
seed: 0
device: auto                # auto | cpu | cuda | cuda:N
check: auto                 # compare with the closed form: true | false | auto (unless that takes minutes)

data:
  # To fit your own file, replace the next line with the three below it.
  synthetic: {function: sine, rows: 1e4, inputs: 1, noise: 0.1}
  # path: plant.csv         # beside this file: a text table, workbook, .npy file or Parquet set
  # target: PE              # the column to predict
  # inputs: [AT, V]         # by default, every other column of numbers
  validation: 0.2           # the share of rows held out from training

model:
  degree: 5                 # a number, a list with one for each input, or auto
  scaling: orthonormal      # orthonormal | standard | none

train:
  optimizer: conjugate      # conjugate is exact and needs no tuning; sgd and adam take mini-batches
  # epochs: 10
  # batch_size: 256
  # learning_rate: 0.01
  # l2: 1e-3                # a ridge penalty

# To compare settings, list them here and run:  polytorch compare THIS_FILE
# sweep:
#   model.degree: [1, 3, 5, 9]
