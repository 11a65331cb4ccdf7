import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from weakshot import UsageError
from weakshot.jobs.config.loading import load_config, parse_overrides, to_yaml
from weakshot.jobs.config.schema import Config

CLEAN = "web: '007'\nimage_size: 64\nfinetune: true\ntrain:\n  lr: 0.001\n"


def read(tmp_path, content, *layers):
    path = tmp_path / "config.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return load_config(path, *layers)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        "# mine\nweb: [007]\nimage-size: '64'\nfinetune: Yes\ntrain.lr: 1e-3\nsimnet:\nbase:\n",
        '{"web": ["./007/"], "image_size": 64.0, "finetune": true, "train": {"lr": 0.001}}',
    ],
)
def test_a_file_as_people_save_it_reads_the_same(tmp_path, content):
    config = read(tmp_path, content)
    assert config == read(tmp_path, CLEAN)
    assert (config.web, config.train.lr) == ((str(tmp_path / "007"),), 0.001)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("seed: 1\nseed: 2\n", "`seed` is given twice.*line 2"),
        ("train.lr: 1\ntrain: {lr: 2}\n", "`train.lr` is given twice"),
        ("train:\n\tlr: 1\n", "not valid YAML.*line 2"),
        ("seed:1\n", "a space after each colon"),
        ("web: caf\xe9\n".encode("cp1252"), "Save it as UTF-8"),
        ("train: {lr: '0,001'}\n", "train.lr is '0,001'"),
        ("train: 5\n", "Did you mean train.optimizer"),
        ("seed: !!python/object/apply:os.getpid []\n", r"seed is \[\]"),
        ("format_version: 2\n", "Upgrade weakshot"),
        ("? [a, b]\n: 1\n", "not valid YAML"),
    ],
)
def test_an_ambiguous_file_gets_its_cause(tmp_path, content, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, content)


def test_later_layers_win(tmp_path):
    flags = {"image_size": 32, "seed": 5, "finetune": None}
    config = read(tmp_path, CLEAN, flags, parse_overrides(["seed = 6", "train.lr=null"]))
    assert (config.image_size, config.seed, config.finetune, config.train) == (
        32,
        6,
        True,
        Config().train,
    )


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(name=st.text(min_size=1), rate=st.floats(0, 10), pairs=st.sampled_from([1, 256, "all"]))
def test_a_saved_config_reads_back_equal(tmp_path_factory, name, rate, pairs):
    config = load_config(
        None, {"address": name}, {"train.lr": rate, "simnet.adversarial_pairs": pairs}
    )
    assert read(tmp_path_factory.mktemp("saved"), to_yaml(config, {"torch": "2"})) == config


def test_a_default_has_the_same_fingerprint_once_it_is_spelt_out():
    from weakshot.data_pipes.storage.files import fingerprint
    from weakshot.jobs.config.loading import with_settings
    from weakshot.jobs.config.schema import Config

    assert fingerprint(Config()) == fingerprint(with_settings(Config(), {}))
