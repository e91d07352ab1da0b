model: MCCLK
dataset: lastfm-2k
weight_decay: 0.00001
beta: 0.01
learning_rate: 0.005
train_batch_size: 256
epochs: 26
