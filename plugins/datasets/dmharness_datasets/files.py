"""Where each file comes from, and its digest."""

from pathlib import Path

from dmharness import DataFile

UCI = "https://archive.ics.uci.edu/ml/machine-learning-databases"
GITHUB = "https://raw.githubusercontent.com"


def _bundled(name: str, sha256: str) -> DataFile:
    return DataFile(name, sha256, bundled=Path(__file__).parent / "bundled" / name)


def _mnist(name: str, sha256: str) -> DataFile:
    url = f"https://ossci-datasets.s3.amazonaws.com/mnist/{name}"
    # TensorFlow Datasets pins the same digests for this address.
    mirror = f"https://storage.googleapis.com/cvdf-datasets/mnist/{name}"
    return DataFile(f"MNIST/raw/{name}", sha256, url, mirrors=(mirror,))


def _usps(name: str, sha256: str, rebuilt: str) -> DataFile:
    url = f"https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/multiclass/{name}"
    description = "rebuilt from the ESL zip-code images; not byte-identical with LIBSVM's file"
    return DataFile(name, sha256, url, other_copies={rebuilt: description})


def _heart(hospital: str, sha256: str) -> DataFile:
    name = f"processed.{hospital}.data"
    return DataFile(f"heart_disease/{name}", sha256, f"{UCI}/heart-disease/{name}")


def _surf(domain: str, sha256: str) -> DataFile:
    name = f"{domain}_SURF_L10.mat"
    mirror = f"{GITHUB}/jindongwang/transferlearning/73cb050b7e8b969b9d0ebb04a9377aa033043eb2"
    return DataFile(f"office_caltech10_surf/{name}", sha256, f"{mirror}/code/BDA/data/{name}")


def _reviews(domain: str, sha256: str) -> DataFile:
    path = f"amazon_review/{domain}_400.mat"
    mirror = f"{GITHUB}/scikit-adaptation/skada-bench/3e0c204b78d1b3d8eb5afee238c7aa8d564ad75f"
    return DataFile(path, sha256, f"{mirror}/data/{path}")


def _review_texts(domain: str, sentiment: str, sha256: str, reduced: str) -> DataFile:
    mirror = f"{GITHUB}/lorenzoritter/domainadaption/f35a75418ea0ecf75dd85237bfcf68c224533747"
    folder = "kitchen_%26_housewares" if domain == "kitchen" else domain
    return DataFile(
        f"amazon_text/{domain}/{sentiment}.review",
        sha256,
        f"{mirror}/sorted_data_acl/{folder}/{sentiment}.review",
        other_copies={reduced: "reduced: every review, without its author or contact details"},
    )


def _state(code: str, sha256: str) -> DataFile:
    mirror = f"{GITHUB}/BastiSrd/FairnessBenchmarkingFL/6862f176a797e749b8a7e00d8d623e05ea424fc2"
    name = f"{code}_data.csv"
    return DataFile(f"acs_income/{name}", sha256, f"{mirror}/Datasets/acs_dataset/{name}")


def _logits(folder: str, **digests: str) -> tuple[DataFile, ...]:
    mirror = f"{GITHUB}/luferrer/expected_cost/96253fe48a4ab0f5934b252fb38351bd1838aa14"
    paths = {f"{folder}/{name}.npy": sha256 for name, sha256 in digests.items()}
    return tuple(
        DataFile(f"logits/{path}", sha256, f"{mirror}/notebooks/data/{path}")
        for path, sha256 in paths.items()
    )


ADULT_TRAIN = _bundled(
    "adult.data.bz2", "c1d56183a7321d3e2e1b3c91df6b7665a4161e7dadeb26fdef28313f5305bdc6"
)
ADULT_TEST = _bundled(
    "adult.test.bz2", "822b0f708ffe3bfc5ea141f8775584a1e44c0fb940a392b1869d09139b5b32b5"
)
GERMAN = _bundled(
    "german.data.bz2", "8e97e14912533b09ed1ebfc1f5681f37600f4fec47a6fd9317a2c82dbb1e1408"
)
MNIST_SUBSET = _bundled(
    "mnist-subset.npz.xz", "4d94787326cea491c192b4a98b4fd0da074748d0c469bf1a32cb62daf02fce61"
)

MNIST_TRAIN_IMAGES = _mnist(
    "train-images-idx3-ubyte.gz", "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609"
)
MNIST_TRAIN_LABELS = _mnist(
    "train-labels-idx1-ubyte.gz", "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c"
)
MNIST_TEST_IMAGES = _mnist(
    "t10k-images-idx3-ubyte.gz", "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6"
)
MNIST_TEST_LABELS = _mnist(
    "t10k-labels-idx1-ubyte.gz", "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6"
)
MNIST = (MNIST_TRAIN_IMAGES, MNIST_TRAIN_LABELS, MNIST_TEST_IMAGES, MNIST_TEST_LABELS)

USPS_TRAIN = _usps(
    "usps.bz2",
    "3771e9dd6ba685185f89867b6e249233dd74652389f263963b3b741e994b034f",
    rebuilt="caec874fbcdcd11751576c8579376130f7555dd1ce150bc52e7a9727e4172409",
)
USPS_TEST = _usps(
    "usps.t.bz2",
    "a9c0164e797d60142a50604917f0baa604f326e9a689698763793fa5d12ffc4e",
    rebuilt="70ea41a0f9d2d701cfbc6c6111f7385a82c38d7b9354b365161aa38c587b2da8",
)

COMPAS = DataFile(
    "compas/compas-scores-two-years.csv",
    "c451db85908b2f7fef1d83203bedf6b71ecda0d5af468d82ae62178f91d0cc7d",
    f"{GITHUB}/propublica/compas-analysis/bafff5da3f2e45eca6c2d5055faad269defd135a/"
    "compas-scores-two-years.csv",
    other_copies={
        "2298a924fd7beed9b33957b6b76d15e67757cc1e3334c4ddcf3307b81e9ee745": (
            "reduced: every row of ProPublica's file, in 14 columns that name no person"
        )
    },
)
BANK = DataFile(
    "bank/bank-full.csv",
    "d1513ec63b385506f7cfce9f2c5caa9fe99e7ba4e8c3fa264b3aaf0f849ed32d",
    "https://archive.ics.uci.edu/static/public/222/bank+marketing.zip",
    members=("bank.zip", "bank-full.csv"),
)
COMMUNITIES = DataFile(
    "communities/communities.data",
    "09e0b5c07eae24c1efab19b2edee05e160e7f5743b6f31e31eec3d73624da2ea",
    f"{UCI}/communities/communities.data",
)

TAIWAN_CREDIT = DataFile(
    "taiwan_credit/credit-card-clients.csv",
    "7cfc3bb35b6986be40cccb5d490806f082b46f93afafdce27fd7f409eb5abb02",
    f"{GITHUB}/tailequy/fairness_dataset/abb5a18b822ba56a221c5311082e192e85000b95/"
    "experiments/data/credit-card-clients.csv",
)

CIFAR10_RESNET20 = _logits(
    "cifar10_resnet-20",
    scores="885787701a30e8d15c1108c40f4dccce9714d54c3a94583b33b16b6bf63999fa",
    targets="66f9a58d50e4ddc50e1fc698ea759325fedd091ae85b67ddf9d092ac5eabb65c",
)
CIFAR100_RESNET20 = _logits(
    "cifar100_resnet-20",
    scores="f46d2ca72317f38df9d38d8af19a9c46ab8ce21179276e3956ddad0c7902a2b0",
    targets="4493c2838b7813c9456f6a6a926fa65440529037bde7e8ef1f21390917fe4eae",
)
CIFAR100_VGG19 = _logits(
    "cifar100_vgg19_bn",
    scores="13007bf76660bf257215589ef82bf077a64fadabc05549c0a54d9c40c3b058c8",
    targets="ad1f8dcef5e33a417f59534a31a98f88942e981ac16bfb91b0197f342a0d2c11",
)
AGNEWS_GPT2 = _logits(
    "agnews_gpt2",
    scores="df9eb254784786bce6e03719aa24f0f6cd8d1473b2319cc1583df40e1ee4bdb7",
    targets="ec3f5d3b4daa0ae72bafacac524aa103caf3373604b79299b34019fe589c2b4d",
)

_OFFICE_COMMIT = "9090f7fdd7c149c6158c5145b516abee97bb0944"
OFFICE31 = DataFile(
    "office31",
    "2a04ad56f22bd9640601022fd64045495bb4f8a95374fee3a007a2ea2637e434",
    f"https://github.com/syorami/DDC-transfer-learning/archive/{_OFFICE_COMMIT}.zip",
    members=(f"DDC-transfer-learning-{_OFFICE_COMMIT}/data/Office31",),
    pattern="*/images/*/*.jpg",
)

# By domain: the dataset's source, its target, and then the others.
HEART = {
    "cleveland": _heart(
        "cleveland", "a74b7efa387bc9d108d7d0115d831fe9b414b29ae7124f331b622b4efa0427c8"
    ),
    "hungary": _heart(
        "hungarian", "d1ad108f785768cd3d7e82dc522e6f5a61eea93cccfb3a46ee8076f73fc3d796"
    ),
    "switzerland": _heart(
        "switzerland", "834a405ccf5b66ab4056bb77794adc8df0b7125186454c0a1d002d33c6c3b314"
    ),
    "long-beach": _heart("va", "e7c93d8d0d2acdadfa4c5e8de768e2191e7f618b952e29623f1f0d5949ff6b8f"),
}
OFFICE_CALTECH = {
    "amazon": _surf("amazon", "df32548b994e18d364c99e1f317e1fae100597259f0423a41b90f4f68187bb1f"),
    "caltech": _surf(
        "Caltech10", "4f9334c8ced489d5054de97a5fd51a61f017f3bcd1f38c9a85c6d78cb9d7bda5"
    ),
    "dslr": _surf("dslr", "44d673c68e1d07b837893aa74dba3b986e4a6cc3fd66f0dd357683bdef059216"),
    "webcam": _surf("webcam", "a6a9c78b4b7181dfbb58bcfd351d4ebd737f171c31247b8884948aa156d3f700"),
}
AMAZON = {
    "books": _reviews("books", "7a53b54f0c0e81e7ee4774d762a927399cede9a802a2409732ba00cc1c23a17a"),
    "kitchen": _reviews(
        "kitchen", "b1f4e5ddfbd7b37ad2638fccbf83bd8558abf63b3e8d69a9d5bca77b1a49fed5"
    ),
    "dvd": _reviews("dvd", "13a71d399f9c7ae57064952979c830455057ffd0a8da73f2c9075338d64d98ce"),
    "electronics": _reviews(
        "elec", "f1dd6e01c1eed956d3abe6493a6bb5efc95e6585b8b9b2d856c0c07e12893a35"
    ),
}
# Each domain has its negative reviews, and then its positive ones.
AMAZON_TEXT = {
    "books": (
        _review_texts(
            "books",
            "negative",
            "562c58de7f739c9af2d62377ea2253ff73e89f69c84a332088f341cdb0e09660",
            reduced="b4fb836c7d0cda4ebcc62101761991b008a3dd54b8b63ce133b27e19b83ec029",
        ),
        _review_texts(
            "books",
            "positive",
            "24323836c9ce9601ac43b7ab45fff1ac9b82efda02f1269bf3e8cdc4b019a99a",
            reduced="ed36cf5c1b4d636a225bb7ccc64a863c5b587ad71c244f80b237e8abd9a897b2",
        ),
    ),
    "kitchen": (
        _review_texts(
            "kitchen",
            "negative",
            "0ad1fa1f4539b47933fcef01be674b1246d1dc01403197c1439004cbaf4b543e",
            reduced="941f3a64229d27931ad832362e5d4a9609333a00c0cf4ca6fbd62a930c27019b",
        ),
        _review_texts(
            "kitchen",
            "positive",
            "90ebec2b5a6ac040e16836c32b8efbd92ce98804b916c6367f7ade3b8d536798",
            reduced="655dfb6225d0945c173a4e428582be9a39ebab36bdd3238719691512b4baecc4",
        ),
    ),
    "dvd": (
        _review_texts(
            "dvd",
            "negative",
            "de1b539d29dc7edfbabf0ca4b1bce4e296d486533f3730012e4b49e36e762fa3",
            reduced="536d5c726c6a8c2abe254516961e3bb997da8fce42b05963100207055596989e",
        ),
        _review_texts(
            "dvd",
            "positive",
            "fcf5207f79aa8af4910b5793c15fe90f25eb39501f9f4bdbd8f60a817224e28d",
            reduced="c9ef8cbaf2e29bd5aeabfcb8d4c58df5b4ecbae45662a335f9b1a848dda43db8",
        ),
    ),
    "electronics": (
        _review_texts(
            "electronics",
            "negative",
            "571287120d63e289753231804f33169b2ec4348ca6d24fa0d781a3a08e6376ff",
            reduced="a014fba9db4d65b4f567806203faa57a880a155fc2272cf072276102a77007d0",
        ),
        _review_texts(
            "electronics",
            "positive",
            "98daefad1056ec8d98fe910bdb50ae282695b9c2b89c2bc1513b9d2203b38a11",
            reduced="84116570c62da4655627fe5c67abca353c0950667aa5febd64e3f1dc16ee4e94",
        ),
    ),
}
ACS_INCOME = {
    "md": _state("md", "293dc1ee11ff6b25e154ceba635bf6869273412e796edaa0394e6bd88caf5244"),
    "ms": _state("ms", "c8300b12d61a0ed8cf41450e831349eaed3363779f0551f07d2185ef6162d59a"),
    "al": _state("al", "558f4bf65b9040b2f26eaff339d9ad18fbf51775051a79af364a0bbcb66f4230"),
    "ar": _state("ar", "475b42317a5ef5bfcdc9143edc74e90a736d6d25bf335403a8da0ab6bced1930"),
    "ga": _state("ga", "fc15773f9e851658922fb3000e8a22627c200778e8a3adf2de6047b8b4f57835"),
    "il": _state("il", "ec2e90e92a144bd170ce26ca9ea8b2f51a305e7de73f5c50f3ee30fa4c68db28"),
    "ma": _state("ma", "fc9dd43d29b5b84b066616cd8fc78d404b6de5ebccdb822da213bd382b96c243"),
    "mi": _state("mi", "b2e47226bfd1807dd1aeac33a314c81b5d51f58460f43efd83e26055d4c52ec2"),
    "nc": _state("nc", "a528b27e9b58b9e0c9e5f901f95ae0e1e05b4cd9c400a5289737a0335aaccabc"),
    "nj": _state("nj", "bd42502091b23779fb64002e4e06306d4e5e66be5da3efe022953be6479d2789"),
    "nm": _state("nm", "15bcca48347ac8adaead0cbeed1ee104e3f32b192d1cfe1bd9c7825fec62d26c"),
    "oh": _state("oh", "bf4a460b83772198ecb95a5e07e0555d99b1dfd2a98f3122565e339d8ce2e59f"),
    "pa": _state("pa", "4b63007e6e80c4b1ded89be9cd3bf2a56330da85b496c7989b9260e79daba488"),
    "tn": _state("tn", "0a6d0cfe708a078754e35c2786d031e750cac275d261edddf1764a86178afa7d"),
    "va": _state("va", "a0ff17bb7d1bdb947b4895618ead7b419938f4abd2089c4864ffbf27ff57fe7c"),
    "wa": _state("wa", "c341f6fcf11cc7c458cbd057edd897fca2cda607c16989bad4396d94def97b5d"),
}
