model: KGIN
dataset: lastfm-2k
reg_weight: 1.0
