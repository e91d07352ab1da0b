# The defaults, with the validation cut returned: published models train on the whole file.
model: KGILPlus
dataset: lastfm
fold_in_valid: true
