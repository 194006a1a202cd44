"""The manual's examples run as they are written, and what it names exists."""

import ast
import json
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import typer
from helpers import require
from PIL import Image

import gpusearch as gs
from gpusearch import cli
from gpusearch.imaging import synthetic_eye
from gpusearch.scaling import worker

ROOT = Path(__file__).parent.parent
PAGES = {
    page.stem.lower(): page.read_text(encoding="utf-8")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
# The last step of a line, so that `pip install uv && .uv/bin/uv run gpusearch demo` counts.
COMMAND = re.compile(r"(?:^|&& )(?:\.uv/bin/uv run )?gpusearch (.*)", re.MULTILINE)


def examples(page):
    """Python and gpusearch commands, in order. A shell block that runs a script needs real data."""
    found = re.findall(r"^```(python|sh)\n(.*?)^```", PAGES[page], re.MULTILINE | re.DOTALL)
    return [
        (language, text)
        for language, text in found
        if language == "python" or (COMMAND.search(text) and "python data_tools/" not in text)
    ]


@pytest.fixture
def follow(run):
    """Run all of a page's examples, with the given replacements, which make them smaller."""
    names = {}

    def follow(page, smaller=None):
        outputs = []
        for language, text in examples(page):
            for old, new in (smaller or {}).items():
                assert old in PAGES[page]
                text = text.replace(old, new)
            if language == "python":
                exec(text, names)
            else:
                lines = (shlex.split(line, comments=True) for line in COMMAND.findall(text))
                outputs += [run(*line).out for line in lines]
        return SimpleNamespace(**names, outputs=outputs)

    return follow


def draw_eye(path, identity, sample):
    Path(path).parent.mkdir(exist_ok=True)
    Image.fromarray(synthetic_eye(identity, sample).image).save(path)


def test_every_page_with_examples_has_its_test():
    assert [page for page in PAGES if examples(page) and f"test_{page}_page" not in globals()] == []


def test_readme_page(follow):
    draw_eye("scans/ada.png", 1, 0)
    draw_eye("probe.jpg", 1, 1)
    demo, *_, found = follow("readme", {"gpusearch demo": "gpusearch demo --count 500"}).outputs
    header = re.compile(r"^probe .*", re.MULTILINE)
    assert header.search(demo)[0].split() == header.search(PAGES["readme"])[0].split()
    assert re.search(r"scans/ada.png .* yes", found)


def test_commands_page(follow):
    assert re.search(r"eye-3-0 .* yes", follow("commands").outputs[2])


def test_python_page(follow):
    assert follow("python").best.id == "id-42"


def test_format_page(follow):
    follow("python")
    assert len(follow("format").ids) == 999


def test_images_page(follow):
    assert follow("images").eye.code.shape == (16, 256, 2, 2)


def test_indexes_page(follow, run):
    follow("python")
    run("synth", "drawn", "--images", "--count", 3, "--probes", 1)
    ours = {"people": "drawn/gallery", "probe.png": "drawn/mates/eye-0-1.png"}
    built, found = follow("indexes", ours).outputs
    assert "keypoints" in built
    assert re.search(r"eye-0-0 .* yes", found)


def test_evaluation_page(follow):
    assert follow("evaluation").evaluation.indexes[0].real_cut.bin_miss.rate < 0.2
    assert Path("report/report.html").exists()


def test_decisions_page(follow):
    _, shown = follow("decisions", {"synth daugman": "synth daugman --count 600"}).outputs
    freedom = re.search(r"degrees of freedom +(\d+)", shown)[1]
    assert int(freedom) == pytest.approx(249, rel=0.05)


def test_duplicates_page(follow):
    assert len(follow("duplicates").found) == 1


def test_subjects_page(follow):
    followed = follow("subjects")
    assert (followed.best.subject, followed.best.is_match) == ("0", True)
    by_mean, _, by_trained_rule = followed.outputs
    assert "yes" in by_mean
    assert "yes" in by_trained_rule


def test_fusion_page(follow):
    followed = follow("fusion")
    likely, unlikely = followed.rule.fuse(followed.scores)
    assert likely > unlikely


def test_scale_page(follow, run, monkeypatch):
    """With trials in this process."""
    monkeypatch.setattr(worker, "_launch", lambda job: json.loads(json.dumps(worker._work(job))))
    run("synth", "trial", "--count", 200, "--probes", 10)
    smaller = {
        "--out scale": "--out first",
        "--out own": "--out second",
        "--size 10k,100k,1M,10M": "--size 100,200 --mates 10 --seconds 1e-6",
        "people mates.csv strangers.csv": "trial/gallery trial/mates.h5 trial/strangers.h5",
        "--size 1k,10k,100k": "--size 50,200 --seconds 1e-6",
    }
    followed = follow("scale", smaller)
    assert "sketch" in followed.outputs[1]
    assert [timing.size for timing in followed.result.timings] == [1_000, 10_000]


def test_large_page(follow):
    assert "yes" in follow("large", {"100000": "3000"}).outputs[1]


def test_service_page(run, monkeypatch):
    """The command's server stays up while the other terminal's examples run."""
    from gpusearch import service

    require(shutil.which("curl") and shutil.which("sh"), "the examples need curl and a shell")
    starting, curls = re.findall(r"^```sh\n(.*?)^```", PAGES["service"], re.MULTILINE | re.DOTALL)
    client, own_server = (text for language, text in examples("service") if language == "python")
    names, usual_run = {}, service.Server.run

    def ask(server):
        script = curls.replace("http://127.0.0.1:8000", server.url)
        names["printed"] = subprocess.check_output(["sh", "-ec", script], text=True)
        monkeypatch.setenv("GPUSEARCH_READ_TOKEN", service.Tokens.from_file("people.tokens").read)
        exec(client.replace("http://127.0.0.1:8000", server.url), names)

    def run_for_a_while(server, app, ready=lambda: None):
        def begin():
            ready()
            jobs.append(pool.submit(ask, server))
            jobs[0].add_done_callback(lambda _: server.stop())

        jobs = []
        with ThreadPoolExecutor(1) as pool:
            usual_run(server, app, ready=begin)
        jobs[0].result()

    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(service.Server, "run", run_for_a_while)
    for line in COMMAND.findall(starting.replace("serve people", "serve people --port 0")):
        said = run(*shlex.split(line)).err
    assert "The tokens are in people.tokens" in said
    found, verified, enrolled, deleted, health = map(json.loads, names["printed"].splitlines())
    assert found["results"][0]["candidates"][0] == names["best"]
    assert (names["best"]["id"], verified["match"]) == ("eye-3-0", True)
    assert (enrolled["added"], deleted["deleted"], health["status"]) == (1, 1, "ok")
    exec(own_server.replace("8001", "0"), names)


@pytest.mark.parametrize("page", PAGES)
def test_commands_and_scripts_have_the_options_that_a_page_gives_them(page):
    """Those in the text too, and those that need real data, a card or a long time."""
    commands = typer.main.get_command(cli.app).commands
    known = "|".join(rf"{name}\b" for name in commands)
    code = re.findall(r"^```sh\n([^`]*)^```|^    (\S.*)|`([^`]+)`", PAGES[page], re.MULTILINE)
    for snippet in code:
        text = snippet[0] or snippet[1] or snippet[2].replace("\n", " ")
        for step in re.split(r"\n|&&", text):
            given = set(re.findall(r"(?<!\S)--[a-z-]+", step)) - {"--help"}
            if script := re.search(r"(benchmarks|data_tools)/\w+\.py", step):
                paths = ROOT / script[0], *ROOT.glob(f"{script[1]}/common.py")
                source = "".join(path.read_text(encoding="utf-8") for path in paths)
                assert given <= set(re.findall(r'"(--[a-z-]+)"', source)), step
            elif named := re.match(rf" *(?:\S*gpusearch |(?={known}))([a-z]+)\b", step):
                options = commands[named[1]].params
                assert given <= {n for o in options for n in o.opts + o.secondary_opts}, step


def test_the_architecture_page_names_files_that_exist():
    names = re.findall(r"`(\w+/\w+\.py)`", PAGES["architecture"])
    assert names
    assert [
        n for n in names if not ((ROOT / n).exists() or (ROOT / "gpusearch" / n).exists())
    ] == []


def test_imports_point_up_the_architecture_pages_list():
    table = PAGES["architecture"].partition("| In `gpusearch/` |")[2].partition("\n\n")[0]
    rows = [re.findall(r"`(\w+)/?`", row.split("|")[1]) for row in table.splitlines()[2:]]
    levels = {layer: level for level, row in enumerate(rows) for layer in row}
    for file in *ROOT.glob("gpusearch/[a-z]*.py"), *ROOT.glob("gpusearch/*/**/*.py"):
        own = file.relative_to(ROOT).parts[1].removesuffix(".py")
        assert own in levels, f"docs/architecture.md lacks {own}"
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("gpusearch"):
                for name in node.names:
                    layer = f"{node.module}.{name.name}".split(".")[1]
                    assert levels.get(layer, 0) <= levels[own], f"{file} imports {layer}"


def test_every_public_name_is_documented_and_loads():
    manual = "".join(text for page, text in PAGES.items() if page != "readme")
    assert [name for name in gs.__all__ if not re.search(rf"\b{name}\b", manual)] == []
    assert [getattr(gs, name).__name__ for name in gs.__all__] == gs.__all__


def test_a_name_loads_no_layer_that_it_does_not_need():
    script = "import sys, gpusearch as gs; gs.Fusion; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=ROOT).split()
    assert "gpusearch.fusion" in loaded
    assert not {"gpusearch.gallery", "gpusearch.search", "numba", "h5py"} & set(loaded)


@pytest.mark.parametrize(
    "page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(
        r"\]\(([\w./-]+)#?([\w-]*)\)", page.read_text(encoding="utf-8")
    ):
        text = (page.parent / target).read_text(encoding="utf-8").lower()
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        anchors = {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}
        assert not anchor or anchor in anchors
