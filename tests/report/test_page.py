import msgspec
import traces
from harness import cli, shared_data

from stepscope.analysis import analyse


def all_of(page, selector):
    return page.find_elements("css selector", selector)


def html(path, tmp_path):
    assert cli("report", path, "--html", tmp_path / "report.html").returncode == 0
    return tmp_path / "report.html"


def test_the_page_draws_sorts_filters_and_zooms(browser, tmp_path):
    page = browser(html(shared_data("kineto/two-ranks"), tmp_path))
    assert "Communication is not hidden" in all_of(page, ".finding")[0].text
    assert len(all_of(page, "#heat .cell")) == 4 and len(all_of(page, "#device .bar")) == 2
    assert page.execute_script("return performance.getEntriesByType('resource')") == []

    all_of(page, "#kernels th button")[3].click()
    calls = [float(cell.text) for cell in all_of(page, "#kernels td:nth-child(4)")[:8]]
    assert calls == sorted(calls, reverse=True) and calls[0] > calls[-1]
    all_of(page, "#operators input")[0].send_keys("foreach_mul")
    assert [cell.text for cell in all_of(page, "#operators td:first-child")] == [
        "aten::_foreach_mul_"
    ]

    def width(name):
        return all_of(page, f".frame[title^='{name}']")[0].size["width"]

    assert width("## optimizer") < width("all") / 2
    all_of(page, ".frame[title^='## optimizer']")[0].click()
    assert width("## optimizer") == width("all")


def test_names_stay_text(browser, tmp_path):
    name = '</script><img src=x onerror="document.title=1"><!--@SCRIPT@'
    page = browser(html(traces.steady(tmp_path / "<b>.json", [1000], name), tmp_path))
    assert all_of(page, "#operators td")[0].get_attribute("textContent") == name
    assert all_of(page, "img, b") == [] and page.title.endswith("<b>.json")


def test_64_ranks_fit_in_5_mb(browser, tmp_path):
    digest = analyse(shared_data("kineto/mi300-resnet")).ranks[0]
    digest.steps = [msgspec.structs.replace(digest.steps[0], step=n) for n in range(20)]
    for digest.rank in range(64):
        (tmp_path / f"rank{digest.rank}.digest").write_bytes(msgspec.json.encode(digest))
    path = html(tmp_path, tmp_path)
    assert path.stat().st_size < 5_000_000
    assert len(all_of(browser(path), "#heat .cell")) == 64 * 20
