# Short histories gain from a second layer and a longer fit. The validation cut is returned, since
# published models train on the whole file.
model: KGILPlus
dataset: ifashion
n_layers: 2
extra_kg_layers: 0
n_negatives: 512
epochs: 48
fold_in_valid: true
