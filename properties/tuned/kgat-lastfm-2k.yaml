model: KGAT
dataset: lastfm-2k
layers: [64]
weight_decay: 0.00001
stopping_step: 5
