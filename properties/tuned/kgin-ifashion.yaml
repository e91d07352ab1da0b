model: KGIN
dataset: ifashion
loss: softmax
epochs: 100
