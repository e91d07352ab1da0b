"""Registry entries: the built-in models, and RecBole's other ones."""

import hashlib
import inspect
import os
import re
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from recbole_kgil.options import baselines, derived, stock
from recbole_kgil.options.kgil import KGILOptions
from recbole_kgil.options.kgilplus import KGILPlusOptions
from recbole_kgil.options.resolve import (
    find_recbole_directory,
)
from recbole_kgil.options.run import RunOptions

BASELINE_TRAINER = "recbole_kgil.training.baselines:BaselineTrainer"
SEQUENTIAL_ADAPTER = "recbole_kgil.models.baselines.sequential:adapt_sequential_model"
_GENERAL, _KNOWLEDGE = "general_recommender", "knowledge_aware_recommender"
OPTIONS_BY_FAMILY = {
    _GENERAL: baselines.BaselineOptions,
    _KNOWLEDGE: baselines.KnowledgeOptions,
    "sequential_recommender": stock.SequentialOptions,
}
UNSUPPORTED_MODELS = {
    "NCL": "needs faiss and its own trainer",
    "RaCT": "needs its own trainer, whose stages exchange pickled files",
    "RecVAE": "needs its own trainer",
    "LDiffRec": "needs a file of pretrained item vectors",
    "S3Rec": "needs its own trainer, whose stages exchange pickled files",
    "FEARec": "samples from the augmented sequences of RecBole's own dataset class",
    **dict.fromkeys(("DIN", "DIEN"), "predicts click labels from user and item feature tables"),
    **dict.fromkeys(("FDSA", "GRU4RecF", "SASRecF"), "needs RecBole's item feature table"),
    **dict.fromkeys(("GRU4RecKG", "KSR"), "needs a file of pretrained entity vectors"),
}
_LIBRARIES = ("recbole", "recbole_kgil", "torch", "builtins")


@dataclass(frozen=True)
class ModelEntry:
    """A model with its options and its trainer. A class may be given as `module:name`."""

    name: str
    model: str | type
    declared_options: type[RunOptions]
    trainer: str | type = BASELINE_TRAINER
    is_stock: bool = False  # it also has the options in RecBole's YAML file for the model
    is_implicit: bool = False  # a subclass that was used without `register`

    @property
    def options(self) -> type[RunOptions]:
        """The options class."""
        if self.is_stock:
            return derived.build_recbole_options(self.name, self.declared_options)
        return self.declared_options

    @property
    def trainer_class(self) -> type:
        """The trainer class, which is imported if necessary."""
        return resolve_class(self.trainer)

    @property
    def user_classes(self) -> list[type]:
        """The model and trainer classes, and their ancestors, that the user defined."""
        given = [each for each in (self.model, self.trainer) if isinstance(each, type)]
        return [base for each in given for base in each.__mro__ if is_user_class(base)]

    @property
    def source_digest(self) -> str:
        """A hash of the code of `user_classes`, for cache keys; empty for a built-in model."""
        sources = [*map(_read_source, self.user_classes)]
        return hashlib.sha256(b"".join(sources)).hexdigest()[:16] if sources else ""


def is_user_class(model: type) -> bool:
    """Return whether `model` is defined outside this package and its libraries."""
    return model.__module__.partition(".")[0] not in _LIBRARIES


def _read_source(model: type) -> bytes:
    """Return the source file of a class or, as in a notebook, the bytecode of its methods."""
    path = getattr(sys.modules.get(model.__module__), "__file__", None)
    if path and os.path.isfile(path):
        return Path(path).read_bytes()
    methods = [inspect.unwrap(each) for each in vars(model).values() if inspect.isfunction(each)]
    return repr([_describe_code(method.__code__) for method in methods]).encode()


def _describe_code(code: Any) -> Any:
    if not inspect.iscode(code):
        return code
    return code.co_code, code.co_names, [*map(_describe_code, code.co_consts)]


def resolve_class(reference: str | type) -> type:
    """Return the class of a `module:name` reference, or the class itself."""
    if not isinstance(reference, str):
        return reference
    import torch

    # Importing RecBole's sequential models turns on anomaly detection for the whole process, which
    # makes every backward pass several times slower. The context manager restores the setting.
    with torch.autograd.set_detect_anomaly(torch.is_anomaly_enabled()):
        return resolve_name(reference)


def normalize_model_name(name: str) -> str:
    """Return the lookup key of a name. The papers' BPRMF, GC-MC and kgnn_ls are accepted."""
    key = re.sub(r"[-_ ]", "", name.lower())
    return "bpr" if key == "bprmf" else key


@cache
def list_recbole_models(family: str) -> list[str]:
    """Return the model names of a RecBole family, read from its files without importing them."""
    paths = sorted((find_recbole_directory() / "model" / family).glob("[!_]*.py"))
    flags = re.IGNORECASE | re.MULTILINE
    matches = (re.search(rf"^class ({p.stem})\(", p.read_text("utf-8"), flags) for p in paths)
    return [match[1] for match in matches if match]


def _define_baseline(
    name: str, module: str, options: type[RunOptions], is_stock: bool = False
) -> ModelEntry:
    path = f"recbole_kgil.models.baselines.{module}:{name}"
    return ModelEntry(name, path, options, is_stock=is_stock)


def _define_plugin_model(name: str, options: type[RunOptions]) -> ModelEntry:
    trainer = f"recbole_kgil.training.{name.lower()}:{name}Trainer"
    return ModelEntry(name, f"recbole_kgil.models.{name.lower()}:{name}", options, trainer)


def define_stock(name: str, family: str, options: type[RunOptions] | None = None) -> ModelEntry:
    """Return the entry of one of RecBole's models, which runs unchanged."""
    path = f"recbole.model.{family}.{name.lower()}:{name}"
    return ModelEntry(name, path, options or OPTIONS_BY_FAMILY[family], is_stock=True)


BUILT_IN_MODELS = (
    _define_plugin_model("KGIL", KGILOptions),
    _define_plugin_model("KGILPlus", KGILPlusOptions),
    _define_baseline("BPR", "general", baselines.TableOptions),
    _define_baseline("LightGCN", "general", baselines.LightGCNOptions),
    _define_baseline("SGL", "general", baselines.SGLOptions),
    _define_baseline("FM", "factorization", baselines.FMOptions),
    _define_baseline("NFM", "factorization", baselines.NFMOptions),
    _define_baseline("CKE", "cke", baselines.CKEOptions),
    _define_baseline("KGAT", "kgat", baselines.KGATOptions),
    _define_baseline("KGIN", "kgin", baselines.KGINOptions),
    _define_baseline("MCCLK", "mcclk", baselines.MCCLKOptions),
    _define_baseline("KGCL", "kgcl", baselines.KGCLOptions),
    _define_baseline("KGRec", "kgrec", baselines.KGRecOptions),
    _define_baseline("CKAN", "ckan", baselines.CKANOptions),
    _define_baseline("KRDN", "krdn", baselines.KRDNOptions),
    _define_baseline("MCRec", "mcrec", baselines.MCRecOptions),
    _define_baseline("SASRec", "sasrec", stock.SASRecOptions),
    _define_baseline("Pop", "closed_form", baselines.BaselineOptions),
    _define_baseline("Trending", "closed_form", baselines.TrendingOptions),
    _define_baseline("BuyAgain", "closed_form", baselines.BuyAgainOptions),
    _define_baseline("ItemKNN", "closed_form", stock.ItemKNNOptions),
    _define_baseline("EASE", "closed_form", stock.EASEOptions),
    _define_baseline("GCMC", "general", baselines.BaselineOptions, is_stock=True),
    _define_baseline("NGCF", "general", baselines.BaselineOptions, is_stock=True),
    _define_baseline("KTUP", "ktup", stock.KTUPOptions),
    _define_baseline("MKR", "mkr", stock.MKROptions),
    _define_baseline("KGCN", "kgcn", stock.KGCNOptions),
    _define_baseline("KGNNLS", "kgcn", stock.KGNNLSOptions),
    _define_baseline("RippleNet", "ripplenet", stock.RippleNetOptions),
    define_stock("NeuMF", _GENERAL),
    define_stock("CFKG", _KNOWLEDGE, stock.CFKGOptions),
)
STOCK_OPTIONS: dict[
    str, type[RunOptions]
] = {  # of RecBole's other models, where their YAML files do not suffice
    "ADMMSLIM": stock.ADMMSLIMOptions,
    "SimpleX": stock.SimpleXOptions,
    "SpectralCF": stock.SpectralCFOptions,
}


def find_recbole_model(key: str) -> tuple[str, str] | None:
    """Return the name and the family of one of RecBole's models."""
    for family in *OPTIONS_BY_FAMILY, "context_aware_recommender":
        for name in list_recbole_models(family):
            if normalize_model_name(name) == key:
                return name, family
    return None
