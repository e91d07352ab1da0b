# KGIL as the paper prints it. Values that the paper leaves open follow its authors' code.
loss: bpr                   # eq. 14, on RecBole's loader and uniform negative sampler
train_batch_size: 1024
normalization: paper        # eq. 6 and 11 divide by the degree after the softmax
sum_layer_zero: true        # eq. 12
kg_weight: 1.0              # eq. 11
inv_weight: 1.0             # eq. 15
kg_attention: paper         # eq. 3 to 5
use_relation_trust: false
generators: paper           # eq. 1 and 2
rank_on: each               # eq. 15
initializer: xavier
relation_learning_rate: null
momentum: 0.9
averaging: 0
extra_kg_layers: 0
max_neighbors: null
inv_interval: 1
n_layers: 3
learning_rate: 0.003        # at the authors' 0.0001, small data stops before it learns
generator_learning_rate: 0.0001
generator_interval: 1000
inv_temperature: 0.1
inv_sample_size: 1024
epochs: 200
eval_step: 1
stopping_step: 10
