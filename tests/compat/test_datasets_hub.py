import datasets

from nemo_rl.compat import datasets_hub


def test_download_counts_can_be_turned_off(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", True)  # which fails if the name is gone
    datasets_hub.disable_download_counts()
    assert datasets.config.HF_UPDATE_DOWNLOAD_COUNTS is False


def test_the_fingerprint_follows_the_rows():
    def fingerprint(text):
        return datasets_hub.fingerprint(datasets.Dataset.from_dict({"text": [text]}))

    assert fingerprint("a") == fingerprint("a") != fingerprint("b")
    assert not hasattr(datasets.Dataset, "fingerprint")  # a public name would replace the private one
