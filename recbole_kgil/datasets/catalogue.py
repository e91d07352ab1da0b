"""Public data sets that download on first use, pinned to a commit and a checksum."""

from dataclasses import dataclass

from recbole_kgil.options.conversion import Tails

TERMS = "Third-party data, for non-commercial research under its owners' terms. Cite its authors."


@dataclass(frozen=True)
class CatalogueEntry:
    """Where the files of a data set are, and how they are converted."""

    credit: str
    repository: str  # on GitHub
    commit: str
    directory: str
    files: dict[str, str]  # name -> git blob id
    tails: Tails | None = None  # in the KGAT layout
    is_ordered: bool = False  # a user's line is in time order, and the test follows it
    item_heads_only: bool = False  # keep only the triplets whose head is an item

    @property
    def is_atomic(self) -> bool:
        return any(file.endswith(".inter") for file in self.files)


def _build_amazon_entry(stem: str, sequences: str, attributes: str) -> CatalogueEntry:
    return CatalogueEntry(
        f"Amazon {stem.replace('_', ' ')} (McAuley et al.), as prepared by Zhou et al. for S3-Rec",
        "RUCAIBox/CIKM2020-S3Rec",
        "2a81540ae18615d88ef88227b0c066e5b74781e5",
        "data",
        {f"{stem}.txt": sequences, f"{stem}_item2attributes.json": attributes},
    )


CATALOGUE = {
    "lastfm": CatalogueEntry(
        "Last-FM, as prepared by Wang et al. for KGAT",
        "xiangwang1223/knowledge_graph_attention_network",
        "c03737be46ac26a0b5431efe149828e982ffbbfb",
        "Data/last-fm",
        {
            "train.txt": "905779bf273225caa33049cef2b6cf9b923bd139",
            "test.txt": "ae3e3402405895b0866be03746d547bd701f6888",
            "kg_final.txt": "42d2726e067d743bf73891a7ff8caddb5c1adf84",
            "relation_list.txt": "0a1cec98c3b200ac6afd5c6ecb5ba0413d632ecb",
        },
        tails="items",
    ),
    "amazon-book": CatalogueEntry(
        "Amazon-Book, as prepared by Wang et al. for KGAT",
        "xiangwang1223/knowledge_graph_attention_network",
        "c03737be46ac26a0b5431efe149828e982ffbbfb",
        "Data/amazon-book",
        {
            "train.txt": "af17875a232fbcf27f08270c77fecefe9e4d9806",
            "test.txt": "2b34f222772f224522740242b09ae2e48b395410",
            "kg_final.txt.zip": "7eedb0ed50a9bae8a89ef2193b3a9fb1bf9ed03e",
            "relation_list.txt": "16b6f830f9559e8ada0e70406d788984b714be75",
        },
        tails="items",
        is_ordered=True,
    ),
    "yelp2018": CatalogueEntry(
        "Yelp2018, as prepared by Wang et al. for KGAT",
        "xiangwang1223/knowledge_graph_attention_network",
        "c03737be46ac26a0b5431efe149828e982ffbbfb",
        "Data/yelp2018",
        {
            "train.txt": "c834b6e61cbb6a716b039367f3ddd711ca3a2483",
            "test.txt": "c6564bd93b5ecf6836b4fc5cf5508fc367b91b76",
            "kg_final.txt.zip": "9a11bad2806d43f613787f000d8d826f3bc91767",
            "relation_list.txt": "af62d15d01cec5fecdaf41f99a7e4ef4e944b613",
        },
        tails="items",
        item_heads_only=True,  # the 869,603 triplets of the KGIL paper
    ),
    "mind": CatalogueEntry(
        "Microsoft's MIND news data, as prepared by Yang et al. for KGRec",
        "HKUDS/KGRec",
        "07431ac6021705930e7b208240b1e41793066c6f",
        "data/mind-f",
        {
            "train.txt": "cd1098b892b1fc89a182199beceef800e22ab871",
            "test.txt": "28faa456b018c4181339b48fe84a07c127f6d4d5",
            "kg_final.txt": "115f7418a16bf22496e630653ca78d6e42b30fc5",
            "relation_list.txt": "6372825a7cbc7bd188c32f5bc6a3b1119173813b",
        },
        tails="items",
        is_ordered=True,
    ),
    "ifashion": CatalogueEntry(
        "Alibaba-iFashion, as prepared by Wang et al. for KGIN",
        "HKUDS/KGRec",
        "07431ac6021705930e7b208240b1e41793066c6f",
        "data/alibaba-fashion",
        {
            "train.txt": "9a774b67bf9a214e35a8c7df2c138934aa318458",
            "test.txt": "8bdca5e4e4e043c114743c30f780a078ad6cba19",
            "kg_final.txt": "24b7482fcc7d1431a8c2a91374bf5784464f63e8",
            "relation_list.txt": "4e1c0630723ae4b4efee18d71410890a7f4df6a3",
        },
        tails="items",
    ),
    "lastfm-2k": CatalogueEntry(
        "HetRec 2011 Last.FM 2K (Cantador, Brusilovsky, Kuflik), KGCN's KG, LightKG's split",
        "1371149/LightKG",
        "4776f9aadfb3dfd3296665e4d6c9135baa02b6a2",
        "dataset/lastfm",
        {
            "lastfm.train.inter": "04e295d1edffec65ae81a529ceb9ecfd022df893",
            "lastfm.valid.inter": "6b6e9b684c8cc7c9b09835ab764602dbfd2fc972",
            "lastfm.test.inter": "d1365239b11814df22e531339b7d801c64e2124d",
            "lastfm.kg": "cb7b6e9a26bfdf4f89829dc39cfb32530cbe1d19",
            "lastfm.link": "c7dce5b6f925280b7c466098191a6866030cc6a0",
        },
    ),
    "amazon-beauty": _build_amazon_entry(
        "Beauty",
        "a29773026846d857ec8176cb25f37b23ecf20155",
        "805189e7a6dd1005ef38344f5d556f27b8dc240f",
    ),
    "amazon-sports": _build_amazon_entry(
        "Sports_and_Outdoors",
        "50a7023ca502b42eb0e840c603abda6e851b2018",
        "7c2e9a40c6534163fd8d6d1e3abfbfb860f137b6",
    ),
    "amazon-toys": _build_amazon_entry(
        "Toys_and_Games",
        "5459307b30f65949605b34d350bfad37586a1b97",
        "d13b361c07f57fc032014b86a0723461bbc8e30d",
    ),
}
