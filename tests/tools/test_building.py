"""Index folders: their kinds, resuming after a kill, and adopting a FAISS file."""

import gzip
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import faiss
import msgspec
import numpy as np
import pytest
import transformers

from rollgym import InputError
from rollgym.cli.index import encoding_of
from rollgym.retrieval import bm25, dense
from rollgym.retrieval.building import build_index
from rollgym.retrieval.encoder import Encoder, Encoding
from rollgym.retrieval.index import Index, Recipe
from tests.support import SMOL, write_rows

WORDS = [f"word{n}" for n in range(300)]
ROWS = [{"id": n, "contents": f'"T{n}"\n{" ".join(random.Random(n).sample(WORDS, 6))}'} for n in range(700)]
QUERIES = [row["contents"] for row in ROWS[::50]]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("corpus") / "c.jsonl", ROWS)


@pytest.fixture(scope="module")
def encoding(tmp_path_factory):
    """A small random encoder, with no prefixes, so that a passage finds itself."""
    folder = tmp_path_factory.mktemp("encoder")
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
    transformers.set_seed(0)
    transformers.BertModel(transformers.BertConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(
        folder
    )
    tokenizer.save_pretrained(folder)
    return Encoding(str(folder), query_prefix="", passage_prefix="")


def found(folder, k=3):
    return Index(folder).find(QUERIES, k)


@pytest.mark.parametrize("factory", ["Flat", "HNSW8", "IVF4,SQ8"])
@pytest.mark.real
def test_each_kind_of_index_finds_a_passage_from_its_own_text_in_any_batch(
    corpus, encoding, tmp_path, factory
):
    build_index(corpus, tmp_path, Recipe(encoding=encoding, factory=factory))
    index = Index(tmp_path)
    together = [[hit.document for hit in hits] for hits in index.find(QUERIES, 20)]
    assert all(
        query in [passage.contents for passage in top] for query, top in zip(QUERIES, together, strict=True)
    )
    assert [index.find([query], 20)[0][0].document for query in QUERIES] == [top[0] for top in together]
    assert f"{tmp_path}/dense.faiss" in Path("/proc/self/maps").read_text()


def test_bm25_in_shards_ranks_as_in_one_piece(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(bm25, "_SHARD", 64)
    build_index(corpus, tmp_path)
    whole = bm25.Bm25.of(row["contents"] for row in ROWS).rank(QUERIES, 5)
    assert [[(int(hit.document.id), hit.score) for hit in hits] for hits in found(tmp_path, 5)] == whole


KILLED = """
import os, sys
from contextlib import nullcontext
from pathlib import Path
import msgspec
from rollgym.retrieval import bm25, building, dense

bm25._SHARD = dense._CHUNK = 64
_, corpus, out, recipe, stage, at = sys.argv
def stages(name, total):
    return nullcontext(lambda done: name == stage and done >= int(at) and os.kill(os.getpid(), 9))
building.build_index(Path(corpus), Path(out), msgspec.json.decode(recipe, type=building.Recipe), stages)
"""


@pytest.mark.parametrize(
    ("stage", "at", "left"),
    [("passages read", 0, 700), ("passages tokenised", 300, 380), ("passages encoded", 300, 380)],
)
@pytest.mark.real
def test_a_killed_build_resumes_to_the_same_index(corpus, encoding, tmp_path, monkeypatch, stage, at, left):
    is_dense = "encoded" in stage
    recipe = Recipe(encoding=encoding, factory="IVF4,PQ8x4") if is_dense else Recipe()
    command = [
        sys.executable,
        "-c",
        KILLED,
        corpus,
        tmp_path / "broken",
        msgspec.json.encode(recipe),
        stage,
        str(at),
    ]
    assert subprocess.run(command).returncode == -9
    with pytest.raises(InputError, match="only partly built"):
        Index(tmp_path / "broken")
    if is_dense:
        with (tmp_path / "broken/building/vectors.f32").open("ab") as file:
            file.write(os.urandom(100))
        with pytest.raises(InputError, match="holds vectors from a build of another"):
            build_index(corpus, tmp_path / "broken")

    monkeypatch.setattr(bm25, "_SHARD", 64)
    monkeypatch.setattr(dense, "_CHUNK", 64)
    read, texts = [], bm25.PassageStore.texts
    monkeypatch.setattr(bm25.PassageStore, "texts", lambda *a: (read.append(t) or t for t in texts(*a)))
    build_index(corpus, tmp_path / "broken", recipe)
    assert len(read) == left
    build_index(corpus, tmp_path / "whole", recipe)
    assert found(tmp_path / "broken", 10) == found(tmp_path / "whole", 10)
    assert not (tmp_path / "broken/building").exists()


def test_the_same_command_again_changes_nothing_and_another_is_refused(cli, corpus, tmp_path):
    assert [cli("index", corpus, "--out", tmp_path / "i")[:2] for _ in "ab"] == [
        (0, f"indexed 700 passages into {tmp_path}/i\n")
    ] * 2
    other = write_rows(tmp_path / "other.jsonl", ROWS[:5])
    assert "another corpus" in cli("index", other, "--out", tmp_path / "i")[2]
    assert "neither empty nor an index" in cli("index", other, "--out", tmp_path)[2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"factory": "Nonsense"}, "cannot make 'Nonsense'"),
        ({"factory": "IVF4096,Flat"}, "at least as large"),
        ({"search": "nprobe=4"}, "does not take"),
    ],
)
def test_what_faiss_cannot_do_is_said(corpus, encoding, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        build_index(corpus, tmp_path, Recipe(encoding=encoding, **settings))


@pytest.fixture(scope="module")
def bare(tmp_path_factory, encoding):
    index = faiss.IndexFlatIP(16)
    index.add(Encoder(encoding).encode([row["contents"] for row in ROWS]))
    faiss.write_index(index, str(path := tmp_path_factory.mktemp("bare") / "e5_Flat.index"))
    return path


@pytest.mark.parametrize("zipped", [False, True])
def test_a_faiss_file_is_adopted_without_encoding_or_copying(
    cli, encoding, bare, tmp_path, monkeypatch, zipped
):
    text = "\r\n\r\n".join(map(json.dumps, ROWS)).encode()
    (corpus := tmp_path / "wiki.jsonl").write_bytes(gzip.compress(text) if zipped else text)
    monkeypatch.setattr(dense, "encode_passages", None)
    flags = ["--faiss", bare, "--model", encoding.model, "--query-prefix", ""]
    assert cli("index", corpus, "--out", tmp_path / "i", *flags)[0] == 0
    assert [hits[0].document.contents for hits in found(tmp_path / "i")] == QUERIES
    assert (tmp_path / "i/passages.jsonl").exists() == zipped and not (tmp_path / "i/dense.faiss").exists()
    if not zipped:
        corpus.write_bytes(text[1:])
        with pytest.raises(InputError, match=r"wiki\.jsonl has changed"):
            Index(tmp_path / "i")


def test_a_faiss_file_that_does_not_fit_is_refused(cli, corpus, encoding, bare, tmp_path):
    def error(corpus, path, *flags):
        status, _, err = cli("index", corpus, "--out", tmp_path / "i", "--faiss", path, *flags)
        assert status == 2
        return err

    model = ("--model", encoding.model)
    faiss.write_index(faiss.IndexFlatIP(8), str(narrow := tmp_path / "narrow.index"))
    assert "has 700 vectors, but the corpus has 699" in error(
        write_rows(tmp_path / "c.jsonl", ROWS[1:]), bare, *model
    )
    assert "8 dimensions, but" in error(corpus, narrow, *model)
    assert "not a readable FAISS index" in error(corpus, corpus, *model)
    assert "intfloat/e5-base-v2" in error(corpus, bare)
    assert "find themselves" in error(write_rows(tmp_path / "r.jsonl", ROWS[::-1]), bare, *model)
    other = shutil.copytree(encoding.model, tmp_path / "other")
    transformers.set_seed(1)
    transformers.BertModel(transformers.AutoConfig.from_pretrained(other)).save_pretrained(other)
    assert "find themselves" in error(corpus, bare, "--model", other)
    # An encoder of the same family ranks alike, but gives other vectors.
    index, vectors = faiss.IndexFlatIP(16), faiss.read_index(str(bare)).reconstruct_n()
    aside = np.linalg.svd(vectors)[2][-1]
    index.add(vectors + aside)
    faiss.write_index(index, str(related := tmp_path / "related.index"))
    assert "find themselves" in error(corpus, related, *model)


def publish(folder, pooling=None, layers=("Pooling",), **settings):
    (folder / "1").mkdir(parents=True)
    modules = [{"path": "1", "type": f"sentence_transformers.models.{layer}"} for layer in layers]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1/config.json").write_text(json.dumps(pooling or {"pooling_mode_mean_tokens": True}))
    (folder / "config_sentence_transformers.json").write_text(json.dumps(settings))
    return str(folder)


def test_an_encoder_gets_its_own_prefixes_and_pooling(tmp_path):
    def of(model, **flags):
        found = encoding_of({"model": str(model)} | flags, adopting=False)
        return found.query_prefix, found.passage_prefix, found.pooling, found.normalize

    assert of(tmp_path) == of(publish(tmp_path / "like-e5-base")) == ("", "", "mean", True)
    assert of(publish(tmp_path / "e5-base-v2")) == ("query: ", "passage: ", "mean", True)
    prompts, first = {"query": "Q: ", "document": "D: "}, {"pooling_mode_cls_token": True}
    own = publish(tmp_path / "own", first, prompts=prompts, similarity_fn_name="dot")
    assert of(own) == ("Q: ", "D: ", "cls", False) and of(own, query_prefix="")[:2] == ("", "D: ")
    last = publish(tmp_path / "last", {"pooling_mode": "lasttoken"})
    assert of(last, pooling="cls")[2] == "cls"
    for model, why in [(last, "lasttoken"), (publish(tmp_path / "dense", layers=["Dense"]), "Dense")]:
        with pytest.raises(InputError, match=why):
            of(model)


def test_the_same_command_keeps_the_prefixes_that_an_index_was_begun_with(
    cli, encoding, tmp_path, monkeypatch
):
    corpus, out = write_rows(tmp_path / "c.jsonl", ROWS[:9]), tmp_path / "i"
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(dense, "fill_index", None)
        build_index(corpus, out, Recipe(encoding=Encoding(encoding.model)))
    for _ in ("unfinished", "finished"):
        assert cli("index", corpus, "--out", out, "--method", "dense", "--model", encoding.model)[0] == 0
        assert Index(out).manifest.recipe.encoding.query_prefix == "query: "


def test_an_adopted_corpus_that_was_reordered_does_not_open(corpus, encoding, bare, tmp_path):
    lines = corpus.read_text().splitlines(keepends=True)
    (copy := tmp_path / "copy.jsonl").write_text("".join(lines))
    build_index(copy, tmp_path / "i", Recipe(encoding=encoding, faiss=str(bare)))
    copy.write_text("".join(reversed(lines)))
    with pytest.raises(InputError, match="has changed"):
        Index(tmp_path / "i")
