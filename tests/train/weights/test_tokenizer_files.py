"""An export keeps an open model's tokenizer whole."""

import json

import pytest

from marin import run_steps
from marin.data.tokens import tokenizer as copying
from marin.evaluate import export
from marin.train import open_model, open_models
from tests.data.tokens.chat_tokenizers import HEADED, write_tokenizer
from tests.model.open_folders import write_model

pytestmark = pytest.mark.slow
GENERATION = {"eos_token_id": [256, 259], "pad_token_id": 259, "temperature": 0.6}


@pytest.fixture
def folder(tmp_path):
    folder = write_model(tmp_path / "instruct", "llama")
    write_tokenizer(folder, None, pad_token="<|stop|>", model_max_length=8192)
    (folder / "chat_template.jinja").write_text(HEADED)
    (folder / "generation_config.json").write_text(json.dumps(GENERATION))
    described = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").write_text(json.dumps(described | {"post_processor": None}))
    return folder


def exported(folder, **options):
    step = export("export", open_model("base", folder))
    result = run_steps([step], prefix=folder.parent / "store", backend="inline", **options)[step]
    return {file.name: json.loads(file.read_text()) for file in result.files if file.suffix == ".json"}


def test_the_template_and_settings_are_kept_and_no_start_token_is_added(folder):
    files = exported(folder)
    kept = [files["tokenizer_config.json"][name] for name in ("chat_template", "pad_token", "model_max_length")]
    assert kept == [HEADED, "<|stop|>", 8192]
    assert files["generation_config.json"] == GENERATION
    assert files["config.json"]["pad_token_id"] == 259
    assert files["tokenizer.json"] == json.loads((folder / "tokenizer.json").read_text())
    (folder / "chat_template.jinja").write_text("edited")
    assert exported(folder)["tokenizer_config.json"]["chat_template"] == "edited"


def test_what_was_stored_without_them_stays_cached_until_it_is_run_again(folder, monkeypatch, capfd):
    with monkeypatch.context() as earlier:
        earlier.setattr(open_models.fetch, "__corrections__", ())
        earlier.setattr(copying.copy_tokenizer, "__corrections__", ())
        (folder / "chat_template.jinja").rename(folder / "not read")
        before = exported(folder)
    (folder / "not read").rename(folder / "chat_template.jinja")
    assert "chat_template" not in before["tokenizer_config.json"]
    assert exported(folder) == before
    assert "--rerun '^(base/fetch|base/tokenizer|export)$'" in "".join(capfd.readouterr())
    assert (
        exported(folder, rerun="^(base/fetch|base/tokenizer|export)$")["tokenizer_config.json"]["chat_template"]
        == HEADED
    )
