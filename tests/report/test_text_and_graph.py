"""A report as text, as Graphviz text and in a notebook."""

import re
import shutil
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxfuse
from jaxfuse.report import text

X = jax.ShapeDtypeStruct((128, 128), jnp.float32)

needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")


def layers(x, count=3):
    for _ in range(count):
        x = jnp.tanh(x @ x)
    return x


@pytest.mark.usefixtures("brief")
def test_repeats_are_grouped():
    words = str(jaxfuse.explain(lambda x: layers(x, 200), X))
    assert "200 kernels (1 distinct), 200 operations left to XLA" in words
    assert "tanh, 200 times" in words and "200 x dot_general" in words
    assert len(words.splitlines()) < 20


@pytest.mark.usefixtures("brief")
def test_many_distinct_kernels_make_a_short_table():
    def model(x):
        for scale in range(2, 62):
            x = jnp.tanh(x @ x) * scale
        return x

    lines = str(jaxfuse.explain(model, X)).splitlines()
    assert lines[1].startswith("60 kernels, ")
    assert any(line.endswith(f"{60 - text.ROWS} others") for line in lines)
    assert len(lines) < 70 and max(map(len, lines)) <= text.WIDTH


def test_an_empty_function_has_a_report():
    report = jaxfuse.explain(lambda: None)
    assert "0 kernels, nothing left to XLA" in str(report)
    assert "->" not in report.to_dot()


@pytest.mark.parametrize(
    ("nbytes", "words"), [(0, "0 B"), (999, "999 B"), (999_600, "1 MB"), (1_234_567_890, "1.23 GB")]
)
def test_sizes(nbytes, words):
    assert text.size(nbytes) == words


def test_lines_of_one_function_are_joined():
    lines = ["a b.py:7 (f)", "", "c (1).py:1 (<lambda>)", "a b.py:3 (f)", "d.py:2 (g)"]
    assert text.places(lines, 2) == "a b.py:3,7 (f), c (1).py:1 (<lambda>) and 1 more"


def test_graph_follows_the_data_through_free_views():
    dot = jaxfuse.explain(lambda x: (jnp.sin(x @ x).reshape(-1).sort(), x @ x.T), X).to_dot()
    nodes = re.findall(r'n(\d) \[.*fillcolor=(gray)?.*label="(\w+)', dot)
    assert [(bool(grey), name[:5]) for _, grey, name in nodes] == [
        (True, "dot_g"), (False, "fused"), (True, "sort"), (True, "dot_g"),
    ]  # fmt: skip
    assert re.findall(r"n(\d) -> n(\d)", dot) == [("0", "1"), ("1", "2")]


@needs_dot
def test_a_notebook_draws_bodies_and_shows_users_text_as_it_is():
    def function(x):
        return lax.fori_loop(0, 3, lambda _, h: layers(h, 1), x)

    function.__name__ = 'é"];<b>&amp;\\N\\'
    report = jaxfuse.explain(function, X)
    bundle = report._repr_mimebundle_()
    assert bundle["text/plain"] == str(report)
    svg = ElementTree.fromstring(bundle["image/svg+xml"])
    assert any(words.startswith(function.__name__ + ", for sm_") for words in svg.itertext())
    kinds = [element.get("class") for element in svg.iter()]
    assert (kinds.count("node"), kinds.count("cluster")) == (3, 1)


def test_without_graphviz_a_notebook_shows_the_text(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    report = jaxfuse.explain(layers, X)
    assert report._repr_mimebundle_() == {"text/plain": str(report)}
