model: FM
dataset: lastfm-2k
reg_weight: 0.01
