"""Hub ids load the files that `from_pretrained` selects, from a local mock of the hub."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading
from urllib.parse import urlsplit

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file

from hotloop.models import Checkpoint, load_model
from tests.models.model_helpers import create_reference_model, save_tensors
from tests.models.msmodelslim_writer import DESCRIPTION_NAME, write_msmodelslim_checkpoint
from tests.models.test_tokenizer import TEXT, create_byte_level_tokenizer

REPO_ID = "example/tiny"
COMMITS = dict(main="a" * 40, old="b" * 40, quantized="c" * 40)


@pytest.fixture
def snapshots(tmp_path):
    """A hub cache with only refs and snapshots. "main" has a stale index beside its weights."""
    repository = tmp_path / "remote" / "models--example--tiny"
    (repository / "refs").mkdir(parents=True)
    directories = {}
    for revision, commit in COMMITS.items():
        (repository / "refs" / revision).write_text(commit)
        directories[revision] = repository / "snapshots" / commit
    for revision in "main", "old":
        create_reference_model("llama").save_pretrained(
            directories[revision], max_shard_size="20KB"
        )
    new_weights = create_reference_model("llama", seed=1).state_dict()
    save_tensors(directories["main"] / "model.safetensors", new_weights)
    create_byte_level_tokenizer().save_pretrained(directories["main"])
    quantized = directories["quantized"]
    create_reference_model("llama", seed=2).save_pretrained(quantized)
    write_msmodelslim_checkpoint(load_file(quantized / "model.safetensors"), quantized)
    (quantized / DESCRIPTION_NAME).rename(quantized / "quant_model_description_w8a8.json")
    return directories


def get_expected_head(revision):
    seed = dict(old=0, main=1, quantized=2)[revision]
    return create_reference_model("llama", seed=seed).lm_head.weight


def test_offline_mode_reads_each_revision_from_the_cache(snapshots, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "remote"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert torch.equal(load_model(REPO_ID).head.weight, get_expected_head("main"))
    for name, commit in COMMITS.items():
        for revision in name, commit:
            model = load_model(Checkpoint(REPO_ID, revision))
            assert torch.equal(model.head.weight, get_expected_head(name))
    tokenizer = Checkpoint(REPO_ID).load_tokenizer()
    assert tokenizer.decode(tokenizer.encode(TEXT)) == TEXT
    assert Checkpoint(REPO_ID, "old").load_tokenizer() is None
    with pytest.raises(FileNotFoundError, match=r"revision 'absent'.*offline"):
        Checkpoint(REPO_ID, "absent")


@pytest.fixture
def hub_server(snapshots):
    """Serve `snapshots`. `server.downloads` records each downloaded (revision, file name)."""
    revisions = {name: name for name in COMMITS} | {sha: name for name, sha in COMMITS.items()}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            parts = urlsplit(self.path).path.strip("/").split("/")
            is_listing = parts[:2] == ["api", "models"]
            revision = revisions.get(parts[-1] if is_listing else parts[-2])
            if revision is None:
                return self.send_body(404, b"", {"X-Error-Code": "RevisionNotFound"})
            headers = {"X-Repo-Commit": COMMITS[revision]}
            if is_listing:
                siblings = [dict(rfilename=path.name) for path in snapshots[revision].iterdir()]
                info = dict(id=REPO_ID, sha=COMMITS[revision], siblings=siblings)
                return self.send_body(200, json.dumps(info).encode(), headers)
            path = snapshots[revision] / parts[-1]
            if not path.exists():
                return self.send_body(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
            if self.command == "GET":
                server.downloads.append((revision, path.name))
            body = path.read_bytes()
            self.send_body(200, body, headers | {"ETag": hashlib.sha256(body).hexdigest()})

        do_HEAD = do_GET

        def send_body(self, status, body, headers):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.downloads = []
        thread = threading.Thread(target=server.serve_forever)
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def test_only_the_selected_files_of_a_revision_are_downloaded(hub_server, tmp_path):
    program = """if True:
        import json, sys
        from hotloop.models import Checkpoint, load_model
        for revision in None, "old", "quantized":
            model = load_model(Checkpoint(sys.argv[1], revision))
            print(json.dumps(model.head.weight.tolist()))
        Checkpoint(sys.argv[1], "absent")
    """
    environment = os.environ | dict(
        HF_ENDPOINT=f"http://127.0.0.1:{hub_server.server_port}",
        HF_HOME=str(tmp_path / "home"),
        HF_HUB_CACHE=str(tmp_path / "cache"),
        HF_HUB_OFFLINE="0",
        HF_HUB_ETAG_TIMEOUT="60",
        HF_HUB_DISABLE_TELEMETRY="1",
        TRANSFORMERS_OFFLINE="0",
        no_proxy="127.0.0.1",
    )
    command = [sys.executable, "-c", program, REPO_ID]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "has no revision 'absent'" in result.stderr.splitlines()[-1], result.stderr
    heads = [json.loads(line) for line in result.stdout.splitlines()]
    assert heads == [get_expected_head(revision).tolist() for revision in COMMITS]
    main_downloads = [name for revision, name in hub_server.downloads if revision == "main"]
    assert main_downloads == ["config.json", "model.safetensors"]
