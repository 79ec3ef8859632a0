import linecache
from html.parser import HTMLParser

import numpy as np
import pytest

import jitloom as jt
from jitloom import nn


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    def all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]

    def links(self):
        pairs = {(int(path["data-from"]), int(path["data-to"])) for path in self.all("path")}
        return {(start, end) for start, end in pairs if start != end}


def ones(*shape):
    return jt.array(np.ones(shape, np.float32))


@pytest.mark.parametrize("target", ["cpu", "cuda", "reference"])
def test_the_page_has_every_kernel_and_its_source_and_loads_nothing(target):
    bias = ones(48)
    loss = nn.softmax(nn.relu(ones(32, 40) @ ones(40, 48) + bias), 1).sqr().mean()
    report = jt.explain(loss, jt.grad(loss, bias), device=target)
    page = Page(report.html())
    boxes = [each for each in page.all("button") if each.get("class") == "kernel"]
    assert len(boxes) == len(report.kernels) > 2
    assert all(kernel.source in "".join(page.texts) for kernel in report.kernels)
    assert {"relu", "softmax", "softmax.grad", "input"} <= set(page.texts)
    assert all(start < end for start, end in page.links())
    assert {n for link in page.links() for n in link} >= {len(boxes) - 1}
    assert not [each for _, each in page.tags if {"src", "href"} & set(each)]
    assert "url(" not in report.html()


def test_edges_follow_the_data():
    x = ones(64, 64)
    left, right = x.cumsum(1), x.argsort(1)[0]
    report = jt.explain((left + right).exp(), device="cpu")
    page, last = Page(report.html()), len(report.kernels) - 1
    assert report.kernels[last].ops[-2:] == ["add", "exp"]
    assert page.links() == {(0, last), (1, last)}
    dots = {(each["cx"], each["cy"]) for each in page.all("circle")}
    assert all(tuple(path["d"].split()[-2:]) in dots for path in page.all("path"))


def test_the_users_text_is_escaped(monkeypatch, tmp_path):
    name, code = '<b id="x">&amp;.py', "y = x.exp()  # </dd><script>alert('é')</script>"
    monkeypatch.setitem(linecache.cache, name, (len(code), None, [code], name))
    scope = {"x": ones(8)}
    exec(compile(code, name, "exec"), scope)
    report = jt.explain(scope["y"], device="cpu")
    report.save_html(tmp_path / "page.html")
    page = Page((tmp_path / "page.html").read_text("utf-8"))
    assert {code, f"{name}:1"} <= set(page.texts)
    assert page.all("dt") == [{"title": f"{name}:1"}]
    assert len(page.all("script")) == 1
    ((tag, frame),) = Page(report._repr_html_()).tags
    assert (tag, frame["sandbox"], frame["srcdoc"]) == ("iframe", "allow-scripts", report.html())


def test_nothing_to_run_is_said_so():
    assert "Everything has been computed already." in Page(jt.explain(ones(2)).html()).texts
