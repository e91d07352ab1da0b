"""For each model, the shortest run in which it learns planted structure."""

from recbole_kgil import registry

SMALL = {"embedding_size": 16, "kg_embedding_size": 16, "hidden_size": 16, "gcn_output_dim": 32}
SHORT = {"epochs": 8, "eval_step": 8, "learning_rate": 0.03, "train_batch_size": 512}
LONGER = SHORT | {"epochs": 18, "eval_step": 18}
RECIPE = {"epochs": 8, "eval_step": 8, "temperature": 0.2, "n_negatives": 64}
DATED = {"days": 100, "drift": 0.4}
SPECIAL = {
    "KGIL": {"options": RECIPE},
    "KGILPlus": {"options": RECIPE | {"combiner_steps": 20}},
    "Pop": {"gain": 1},
    "SGL": {"options": SHORT | {"ssl_weight": 0.005}},
    "KTUP": {"options": LONGER | {"learning_rate": 0.02}},
    **{name: {"options": LONGER} for name in ("GCMC", "MKR", "KGCN", "KGNNLS", "CFKG")},
    "Trending": {"data": DATED},
    "BuyAgain": {"data": DATED | {"repeats": 0.4}, "options": {"repeatable": True}},
    "SASRec": {
        "data": {"days": 100},
        "gain": 1.1,
        "options": SHORT
        | {"learning_rate": 0.01, "MAX_ITEM_LIST_LENGTH": 12}
        | {"eval_args": {"order": "TO", "split": {"LS": "valid_and_test"}}}
        | {"hidden_dropout_prob": 0.1, "attn_dropout_prob": 0.1, "inner_size": 16},
    },
}


def filter_known_options(name, options):
    known = registry.find_model(name).options.model_fields
    return {key: value for key, value in (SMALL | options).items() if key in known}


def build_contract_attributes(name):
    """The attributes of its `ModelContract`."""
    special = {"options": SHORT} | SPECIAL.get(name, {})
    return special | {"model": name, "options": filter_known_options(name, special["options"])}
