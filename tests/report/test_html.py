import pytest
from click.testing import CliRunner
from support import tools
from support.fits import get_case_fit, get_failed_fit
from support.reference import case

from cutstan.cli import main
from cutstan.report import render_report
from cutstan.report.methods_text import write_methods_text

COMMENT = "// </pre><img src='absent.png' onerror='window.ran = true'> coût"
CUT = '[[module]]\nname = "a & b"\nobserves = ["nhpv"]\n[[module]]\nname = "<script>"\nobserves = ["ncases"]\n'
CHROMIUM_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    (directory / "<i>.stan").write_text(f"{COMMENT}\n{(case('hpv') / 'model.stan').read_text()}", encoding="utf-8")
    (directory / "cut.toml").write_text(CUT)
    inputs = [directory / "<i>.stan", "--cut", directory / "cut.toml", "--data", case("hpv") / "data.json", "--seed", 1]
    for command_line in (
        ["sample", *inputs, "--output", directory / "run"],
        ["compare", *inputs, "--output", directory / "run"],
        [
            "report",
            directory / "run",
            "--output",
            directory / "report.html",
            "--plots",
            directory / "plots",
            "--format",
            "svg",
        ],
    ):
        result = CliRunner().invoke(main, list(map(str, command_line)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
    return directory / "report.html"


def test_the_command_saves_each_plot(report):
    assert {path.stem for path in report.parent.glob("plots/*.svg")} == {"graph", "order", "audit", "comparison"}


def test_chromium_shows_the_figures_and_the_users_text_and_fetches_nothing(report):
    executable = tools.require_chromium()
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=CHROMIUM_FLAGS)
        page = browser.new_page(bypass_csp=True, offline=True)  # so that the page's own policy masks no injection
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(report.as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [report.as_uri()]
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 200)") == [True] * 4
        assert page.evaluate("[document.scripts.length, window.ran === undefined]") == [0, True]
        assert page.inner_text("h1 + div") == "Diagnostics passed."
        assert page.inner_text("h1") == "Cut posterior of <i>.stan"
        assert page.get_by_role("cell", name="<script>", exact=True).first.is_visible()
        assert COMMENT in page.text_content("body")
        assert page.locator("h2").all_inner_texts() == [
            "Graph", "Factorisation", "Programs", "Summary", "Diagnostics", "Does the cut matter?", "Methods",
        ]  # fmt: skip


def test_failed_status_precedes_all_sections():
    page = render_report(get_failed_fit())
    assert page.index("Diagnostics FAILED") < page.index("Module prevalence") < page.index("<h2>")


def test_a_comparison_with_a_failed_fit_is_flagged_at_the_top_and_in_its_section():
    page = render_report(get_case_fit("hpv"), [{"good": get_case_fit("hpv"), "stuck": get_failed_fit()}])
    assert page.index("comparison below failed") < page.index("<h2>") < page.index("stuck: Module prevalence")


def test_methods_text_describes_and_cites_only_the_methods_used():
    cut_text, references = write_methods_text(get_case_fit("hpv"))
    assert "prevalence (nhpv) and cancer (ncases)" in cut_text and "stanli 0.24" in cut_text and "power" not in cut_text
    tempered_text, tempered_references = write_methods_text(get_case_fit("influence_partial"))
    assert "green at the power 0.2" in tempered_text
    assert [item.split(",")[0] for item in tempered_references if item not in references] == ["Carmona"]
