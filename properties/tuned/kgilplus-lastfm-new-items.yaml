# Every test item is new, so validation holds out whole items, and chooses new_item_offset.
# Such a validation says nothing about the embedding: its settings are those of lastfm.
model: KGILPlus
dataset: lastfm-new-items
valid_holdout: items
temperature: 0.07
popularity: 0.6
epochs: 40
eval_step: 40
fold_in_valid: true
shortlist_size: 128
combiner_steps: 1200
