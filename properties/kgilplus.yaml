# Every option of KGILPlus, at its default.
dataset: ml-100k                    # a directory under data_path, or a name in the catalogue
data_path: dataset_atomic           # holds one directory per data set
encoding: utf-8                     # text encoding of the data files
field_separator: null               # column separator; null takes the header's
seq_separator: " "                  # separates the values in a token_seq cell
USER_ID_FIELD: user_id              # user column
ITEM_ID_FIELD: item_id              # item column
TIME_FIELD: timestamp               # time column
LABEL_FIELD: label                  # a row with 0 or less in this column is non-positive
HEAD_ENTITY_ID_FIELD: head_id       # head column of the kg file
RELATION_ID_FIELD: relation_id      # relation column of the kg file
TAIL_ENTITY_ID_FIELD: tail_id       # tail column of the kg file
ENTITY_ID_FIELD: entity_id          # entity column of the link file
load_col: null                      # columns that may be read, by file; null allows all
unload_col: null                    # columns that are not read, by file
unused_col: null                    # columns that filter and split, but reach no model
threshold: null                     # rows below it are non-positive, as in {rating: 4}
rm_dup_inter: null                  # keep only the first or last row of a pair
val_interval: null                  # keep rows by value, as in {rating: "[4,inf)", genre: [Drama, War]}
filter_inter_by_user_or_item: true  # keep only the ids in a .user or .item file that load_col names
user_inter_num_interval: null       # keep users by their number of rows, as in "[5,inf)"
item_inter_num_interval: null       # keep items by their number of rows
entity_kg_num_interval: null        # keep entities by their number of triplets
relation_kg_num_interval: null      # keep relations by their number of triplets
drop_unlinked_items: false          # drop items without triplets, as stock RecBole does for KG models
include_new_items: false            # also rank linked items that have no interaction
benchmark_filename: null            # suffixes of pre-split files, if not [train, valid, test]
eval_args: null                     # how NAME.inter is split; null is the data set's default, or 80/10/10 at random by user
use_order: true                     # models get the events' times or order; false is the order-blind protocol
repeatable: null                    # a user's earlier items may be recommended again; null decides from train
valid_ratio: 0.05                   # share of train held out when pre-split data has no validation file
valid_holdout: pairs                # what valid_ratio holds out; items selects settings for cold-start items
protocol: clean                     # clean removes test pairs from train; published leaves and hides them
seed: 2020                          # seeds the split and the training
model: KGILPlus                     # the model to train
output_dir: null                    # the run directory; null creates one under checkpoint_dir
checkpoint_dir: saved               # parent of the run directories
kg_reverse_r: false                 # add inverse triplets, unless the model has them anyway
epochs: 24                          # maximum number of passes over the training pairs
train_batch_size: null              # pairs per step; null uses all pairs
train_neg_sample_args: {distribution: uniform, sample_num: 1, alpha: 1.0}  # negatives drawn for each pair, with loss: bpr
learner: adam                       # optimiser
learning_rate: 0.06                 # the optimiser's step size
weight_decay: 0.0                   # the optimiser's L2 penalty
clip_grad_norm: null                # gradient clipping, as in {max_norm: 5}
eval_step: 8                        # epochs between validations; 0 keeps the last epoch
stopping_step: 0                    # early stopping: validations without improvement that are tolerated
valid_metric: null                  # selects the epoch; null is the first metric at the largest cut-off
metrics: [Recall, NDCG]             # RecBole's ranking metrics
topk: [10, 20]                      # cut-offs of the metrics
fold_in_valid: false                # after model selection, add the validation pairs to the graph, without retraining
eval_batch_size: 4194304            # user-item scores per batch when ranking
use_gpu: true                       # use CUDA if it is available
gpu_id: 0                           # index among the visible GPUs
threads: null                       # CPU threads; null uses the available cores
show_progress: true                 # print progress to standard error
loss: softmax                       # the pipeline supports only this loss
temperature: null                   # of the softmax; null selects it on validation
popularity: null                    # weight of log(item degree) in the score; null selects it on validation
trend: null                         # weight of log(recent / all-time popularity); null selects it under a temporal split
trend_half_life: null               # of recent popularity, in durations of the last eighth of events; null selects it
n_negatives: 256                    # negatives in each user's softmax; null is 128 to 2048, by user count and temperature
negative_power: 0.75                # negatives are drawn by item degree to this power
hard_negative_share: 0.5            # share of the negatives that are importance-sampled from similar users
momentum: 0.6                       # Adam's beta 1
averaging: 0.8                      # decay of the moving average of the weights, which is validated and kept
relation_learning_rate: 0.003       # learning rate of the relation embeddings; null uses learning_rate
embedding_size: 64                  # embedding dimension d
n_layers: 1                         # layers L of message passing
extra_kg_layers: 1                  # additional layers over the KG alone
max_neighbors: 32                   # an entity aggregates this many triplets, sampled by attention; null is all
n_envs: 1                           # environments M
inv_weight: 0.01                    # weight of the invariance losses
var_weight: 1.0                     # weight (lambda) of their variance over environments
inv_temperature: 0.2                # temperature of both invariance losses
inv_sample_size: 256                # items, and users, in an invariance loss
inv_interval: 4                     # steps between invariance losses; other steps use the environments' mean mask
generator_interval: 8               # model steps T between generator updates
generator_learning_rate: 0.1        # the generators' learning rate
mask_temperature: 0.5               # temperature of the Gumbel masks
kg_weight: 5.0                      # weight of the knowledge term in an item's layer
kg_attention: relevance             # weight a head's triplets by their relevance, or by eq. 3 to 5
generators: balanced                # each environment keeps half of every relation, or is unconstrained as in eq. 1
rank_on: mean                       # one ranking loss on the environments' mean vectors, or one each as in eq. 15
normalization: symmetric            # paper divides attention weights by the degree once more
sum_layer_zero: false               # include the raw embeddings in the sum of layers
initializer: spectral               # initialize from the interactions' singular vectors, or randomly
recency_power: null                 # a user's n-th latest item has weight n^-power; null selects it if the split is by time
new_item_offset: null               # added to the score of items without interactions; null selects it
step_memory: null                   # GB for a step's tables, above which environments run in blocks; null is a third of memory
use_kg: true                        # false uses only the interaction graph, in one environment
use_generators: true                # false draws random masks
use_kg_attention: true              # false weights a head's triplets equally
use_relation_trust: true            # false gives full weight to a relation even if its triplets have low relevance
use_fact_popularity: false          # false gives every item without interactions the same popularity offset
use_interaction_attention: false    # false weights a user's items equally
shortlist_size: 64                  # candidates that each retriever returns
combiner_steps: 400                 # maximum training steps of the reranker
reranker_weight: null               # of the reranker's output, against the embedding's; null selects it
max_embedding_events: 2500000       # with more training events, the embedding trains on a sample of users
use_relevance: true                 # false counts every triplet as fully relevant
channels: null                      # feature extractors; null uses the defaults that apply
retrievers: null                    # what retrieves candidates; null uses the embedding and every channel
reranker: gated                     # the name of a registered reranker
channel_options: null               # options of channels, retrievers and the reranker, as {NAME: {OPTION: VALUE}}
