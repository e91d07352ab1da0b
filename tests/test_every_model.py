"""The contract for the whole registry, and how models are found and registered."""

import pytest
import torch
from helpers import build_untrained_model, format_flags, reload_model
from recbole.model.abstract_recommender import GeneralRecommender
from recbole.utils import InputType
from short_runs import RECIPE, SHORT, build_contract_attributes, filter_known_options

import recbole_kgil
from recbole_kgil import registry
from recbole_kgil.api.keywords import resolve_run_options
from recbole_kgil.cli import main
from recbole_kgil.data.synthetic import synthesize
from recbole_kgil.datasets.loading import load_data
from recbole_kgil.errors import OptionError
from recbole_kgil.loading.runs import open_run
from recbole_kgil.models import building
from recbole_kgil.models.baselines.tables import EmbeddingTables, TableModel, create_embedding_table
from recbole_kgil.options.baselines import TableOptions
from recbole_kgil.options.resolve import find_recbole_directory
from recbole_kgil.recbole.config import KGILConfig
from recbole_kgil.runs.fitting import fit_model
from recbole_kgil.testing import METRIC, TOP_K, ModelContract
from recbole_kgil.training.sampling import build_training_loader

TABLE_MODELS = [
    entry.name for entry in registry.BUILT_IN_MODELS if issubclass(entry.options, TableOptions)
]

# Shallower models and larger batches than the defaults, which still learn the planted structure.
SHALLOW = {
    "KRDN": {"context_hops": 1, "max_iter": 1, "n_negatives": 16},
    "MCCLK": {"n_hops": 1, "k": 3},
    "KGRec": {"context_hops": 1, "mae_size": 16},
    "KGAT": {"layers": [16]},
    "KGCL": {"n_layers": 1},
    "SGL": {"n_layers": 1},
    "RippleNet": {"n_hop": 1},
    "KGIN": {"context_hops": 1},
    "CKAN": {"set_size": 8, "n_layers": 1},
    "SASRec": {"n_layers": 1, "learning_rate": 0.02, "train_batch_size": 1024},
    "NGCF": {"hidden_size_list": [16]},
    **{name: {"epochs": 4, "popularity": 0.3} for name in ("KGIL", "KGILPlus")},
}
LARGE_BATCHES = {"epochs": 8, "eval_step": 8, "train_batch_size": 2048, "learning_rate": 0.06}
MEDIUM_BATCHES = {"epochs": 10, "eval_step": 10, "train_batch_size": 1024}
SCHEDULES = {
    **dict.fromkeys(("LightGCN", "SGL", "FM", "NFM", "KGIN", "MCCLK", "KGRec"), LARGE_BATCHES),
    **dict.fromkeys(("CKAN", "MCRec", "RippleNet", "NeuMF"), LARGE_BATCHES),
    **dict.fromkeys(("KGCL", "KRDN"), MEDIUM_BATCHES),
    "CFKG": LARGE_BATCHES | {"epochs": 16, "eval_step": 16},
    **dict.fromkeys(("MKR", "KGNNLS"), MEDIUM_BATCHES | {"epochs": 22, "eval_step": 22}),
}

for name in (entry.name for entry in registry.BUILT_IN_MODELS):
    attributes = build_contract_attributes(name)
    attributes["options"] |= SHALLOW.get(name, {}) | SCHEDULES.get(name, {})
    globals()[f"Test{name}"] = type(f"Test{name}", (ModelContract,), attributes)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    shape = {"users": 200, "items": 100, "items_per_user": 24, "items_per_attribute": 10}
    synthesize("small", root, useful_relations=1, **shape)
    return {
        "dataset": "small",
        "data_path": root,
        "topk": TOP_K,
        "use_gpu": False,
        "show_progress": False,
    }


def compute_validation_score(data, **settings):
    options = registry.resolve_options((), data | settings)
    return fit_model(KGILConfig(options), load_data(options).splits).validation_metrics[METRIC]


@pytest.fixture(scope="module")
def pop_score(data):
    return compute_validation_score(data, model="Pop")


@pytest.fixture
def isolated_registry(monkeypatch):
    monkeypatch.setattr(registry, "_entries", dict(registry._entries))


@pytest.mark.parametrize("name", TABLE_MODELS)
def test_a_table_model_learns_under_the_recipe(data, pop_score, name):
    settings = filter_known_options(
        name, RECIPE | {"epochs": 3, "popularity": 0.3} | SHALLOW.get(name, {})
    )
    assert compute_validation_score(data, model=name, loss="softmax", **settings) > 1.2 * pop_score


def test_the_recipe_has_kgils_defaults():
    kgil, ours = (
        registry.resolve_options((), {"model": m, "loss": "softmax"}) for m in ("KGIL", "BPR")
    )
    for name in "learning_rate", "n_negatives", "momentum", "averaging", "train_batch_size":
        assert getattr(ours, name) == getattr(kgil, name)


def test_every_model_gets_one_split(data):
    names = "Pop", "KGAT", "CFKG", "KGIL"
    options = (registry.resolve_options((), data | {"model": name}) for name in names)
    assert len({load_data(each).splits.digest for each in options}) == 1


@pytest.mark.parametrize(
    ("typed", "name"),
    [("BPRMF", "BPR"), ("gc-mc", "GCMC"), ("KGNN-LS", "KGNNLS"), ("buy_again", "BuyAgain")],
)
def test_the_papers_spellings_are_accepted(typed, name):
    assert registry.find_model(typed).name == name


def test_recboles_own_file_for_each_model_is_accepted():
    names = [
        name
        for family in registry.OPTIONS_BY_FAMILY
        for name in registry.list_recbole_models(family)
    ]
    for name in {*names, "FM", "NFM", "SASRec"} - registry.UNSUPPORTED_MODELS.keys():
        if (file := find_recbole_directory() / "properties" / "model" / f"{name}.yaml").exists():
            assert resolve_run_options([file], {"model": name}).model == name


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "DeepFM"}, "DeepFM cannot run here: it is a context-aware model"),
        ({"model": "ncl"}, "NCL cannot run here: it needs faiss"),
        ({"model": "os:getcwd"}, "Unknown model"),
        ({"model": "NeuMF", "use_pretrain": True}, "use_pretrain=True: is not supported"),
        ({"model": "ConvNCF", "pre_model_path": "a.pth"}, "a.pth: is not supported"),
        ({"model": "ItemKNN", "k": "many"}, "k=many: must be a whole number"),
        ({"model": "KGCN", "aggregator": "mean"}, "aggregator=mean: must be 'sum'"),
        ({"model": "BPR", "temperature": 0.3}, "temperature=0.3 has no effect"),
        ({"model": "BuyAgain", "repeatable": False}, "set repeatable=true"),
        ({"model": "Trending"}, "Trending needs the time of each interaction"),
        ({"model": "SASRec"}, "SASRec needs the time of each interaction"),
        ({"model": "CDAE", "loss_type": "hinge"}, "RecBole's CDAE cannot run .* Invalid loss_type"),
    ],
)
def test_an_unsupported_model_or_option_is_refused_with_its_cause(data, options, message):
    with pytest.raises(OptionError, match=message):
        recbole_kgil.run(**data, **options)


@pytest.mark.parametrize("name", ["SimpleX", "MultiVAE", "CDAE", "DMF", "NAIS", "ADMMSLIM"])
def test_recboles_other_models_run_by_name(data, name):
    """Some have oddly written defaults, and ADMMSLIM breaks ties at random."""
    result = recbole_kgil.run(name, **data, epochs=1)
    assert recbole_kgil.evaluate(result.output_dir)["test"] == result.test


def test_insufficient_memory_is_reported_before_training(data, monkeypatch, tmp_path):
    monkeypatch.setattr(building, "get_available_memory", lambda: 100_000)
    with pytest.raises(OptionError, match="EASE needs about"):
        recbole_kgil.run("EASE", **data)
    assert not any((tmp_path / "cwd").iterdir())


class UserModel(GeneralRecommender):
    """A model as RecBole's users write them."""

    input_type = InputType.PAIRWISE

    def __init__(self, config, dataset):
        super().__init__(config, dataset)
        self.user_embedding = torch.nn.Embedding(self.n_users, 16)
        self.item_embedding = torch.nn.Embedding(self.n_items, 16)
        self.tau = config["tau"] or 1
        for weight in self.parameters():
            torch.nn.init.xavier_normal_(weight)

    def forward(self):
        return self.user_embedding.weight, self.item_embedding.weight

    def score_pairs(self, user, item):
        return (self.user_embedding(user) * self.item_embedding(item)).sum(1) / self.tau

    def calculate_loss(self, batch):
        negative = self.score_pairs(batch[self.USER_ID], batch[self.NEG_ITEM_ID])
        return torch.nn.functional.softplus(negative - self.predict(batch)).mean()

    def predict(self, batch):
        return self.score_pairs(batch[self.USER_ID], batch[self.ITEM_ID])


class MyTables(TableModel, GeneralRecommender):
    def __init__(self, config, dataset):
        super().__init__(config, dataset)
        self.users, self.items = (
            create_embedding_table(self.n_users, 16),
            create_embedding_table(self.n_items, 16),
        )

    def compute_tables(self):
        return EmbeddingTables(self.users, self.items)


class TestAUsersModel(ModelContract):
    model = UserModel
    options = SHORT


class TestAUsersModelUnderTheRecipe(ModelContract):
    model = UserModel
    options = {"loss": "softmax", "epochs": 4, "n_negatives": 64}


class TestAUsersTableModel(ModelContract):
    model = MyTables
    options = SHORT


def test_the_contract_fails_a_model_that_keeps_state_outside_its_weights(data, isolated_registry):
    class UnsavedState(UserModel):
        def calculate_loss(self, batch):
            self.tau = -1
            return super().calculate_loss(batch)

    recbole_kgil.register(UnsavedState)
    stored = open_run(recbole_kgil.run("UnsavedState", **data, epochs=1).output_dir)
    with pytest.raises(AssertionError):
        ModelContract().test_the_stored_run_gives_the_reported_metrics(stored.result)


def test_a_registered_class_works_with_every_command(data, isolated_registry):
    recbole_kgil.register(UserModel, tau=1, learning_rate=0.5, epochs=2, eval_step=1)
    assert main(["--model=usermodel", "--tau=0.5", "--output_dir=run", *format_flags(data)]) == 0
    result = recbole_kgil.resume("run")
    model, config, _ = reload_model(result)
    assert (model.tau, config["learning_rate"], config["epochs"]) == (0.5, 0.5, 2)
    assert model.user_embedding.weight.abs().max() > 1  # four steps of 0.003 could not do that
    with pytest.raises(OptionError, match="built-in"):
        recbole_kgil.register(type("BPR", (UserModel,), {}))
    with pytest.raises(OptionError, match="learning_rate=-1"):
        recbole_kgil.register(UserModel, learning_rate=-1)


def test_a_registered_models_own_temperature_is_not_the_recipes(isolated_registry):
    recbole_kgil.register(UserModel, temperature=0.01, n_layers=2, extra=None)
    options = resolve_run_options(
        [], {"model": "UserModel", "temperature": "0.005", "extra": "[1, 2.5]"}
    )
    assert (options.temperature, options.extra) == (0.005, [1, 2.5])
    with pytest.raises(OptionError, match="n_layers="):
        resolve_run_options([], {"model": "UserModel", "n_layers": "0.5"})


def test_a_registered_options_class_sets_the_memory_requirement(data, isolated_registry):
    class Options(TableOptions):
        BYTES_PER_ITEM_PAIR = 2**40

    recbole_kgil.register(MyTables, Options)
    with pytest.raises(OptionError, match="MyTables needs about"):
        recbole_kgil.run("MyTables", **data)


def test_the_recipe_refuses_a_forward_without_tables(data, isolated_registry):
    recbole_kgil.register(type("Blank", (UserModel,), {"forward": lambda self: None}))
    with pytest.raises(OptionError, match="to return a table of users"):
        recbole_kgil.run("Blank", **data, loss="softmax", temperature=0.2)


def test_mcclk_merges_batches_unless_their_size_is_given(data):
    def count_steps(**options):
        model, config, dataset, _ = build_untrained_model(
            data, model="MCCLK", embedding_size=16, **options
        )
        ((batches, _),) = model.iterate_phases(build_training_loader(config, dataset))
        sizes = [len(batch) for batch in batches]
        assert sum(sizes) == len(dataset)
        return len(sizes)

    assert count_steps(max_steps=2) == 2
    assert count_steps(train_batch_size=16) > 64
