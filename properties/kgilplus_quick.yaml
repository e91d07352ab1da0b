# KGILPlus for a first look at large data: nothing is searched, and every stage is short.
model: KGILPlus
temperature: 0.14
popularity: 0.6
new_item_offset: 0
epochs: 4
eval_step: 0
n_negatives: 64
extra_kg_layers: 0
use_kg_attention: false
use_relation_trust: false
kg_attention: paper
channels: [similar_items, attributes]
shortlist_size: 24
combiner_steps: 100
