"""`devpool report`: its data, and its page in a real browser."""

import json
import shutil
import subprocess
from urllib.parse import unquote

import pytest
from command import EXAMPLE_TRACE, HEADER, MIB, NASTY, devpool, row

TRACE = HEADER + "".join(
    [
        row("allocate", 1, 8 * MIB),
        row("allocate", 2, 40 * MIB, stream=7),
        row("free", 1, 8 * MIB),
        row("allocate", 3, 2 * MIB),
    ]
)

# Runs after the page's own script, and leaves what it finds where --dump-dom shows it.
PROBE = """<script>
const hover = (element) => {
  const box = element.getBoundingClientRect();
  element.dispatchEvent(new PointerEvent("pointermove",
    {bubbles: true, clientX: box.left + box.width / 2, clientY: box.top + 1}));
  return document.getElementById("tip").textContent;
};
const all = (selector) => [...document.querySelectorAll(selector)];
const found = {
  text: document.body.innerText, foreign: all("main img, main script").length,
  tops: all(".members, .refusal, .live").map((shape) => shape.getBBox().y),
  limits: all(".limit").length, requests: performance.getEntriesByType("resource").length,
};
Object.assign(found, all(".plan").length ? {
  boxes: all(".plan rect").map((box) => box.getBBox()).map(({x, y, width, height}) =>
    [x, y, width, height]),
  box: hover(all(".plan rect")[0]),
} : {
  live: all(".live")[0].getBBox().height, reserved: all(".reserved")[0].getBBox().height,
  pieces: all(".map rect").length,
  chart: hover(all(".chart")[0]), piece: hover(all(".map rect")[0]),
});
document.body.textContent = "FOUND" + encodeURIComponent(JSON.stringify(found)) + "FOUND";
</script>"""


def in_browser(page, tmp_path):
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if not browser:
        pytest.skip("chromium is not installed")
    path = tmp_path / "probed.html"
    path.write_text(page + PROBE)
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
    dom = subprocess.check_output(
        [browser, *flags, f"--user-data-dir={tmp_path}/profile", "--dump-dom", path.as_uri()],
        stderr=subprocess.DEVNULL,
        text=True,
        timeout=120,
    )
    return json.loads(unquote(dom.split("FOUND")[1]))


def test_a_trace_is_drawn_at_its_peak():
    (section,) = devpool("report", "-", "--json", "--limit", "64M", stdin=TRACE).json["sections"]
    points = section["chart"]["points"]
    assert [point[0] // MIB for point in points] == [8, 48, 40, 42]
    assert all(live <= reserved <= limit == 64 * MIB for live, reserved, limit in points)
    assert section["chart"]["mark"] == 1
    assert [owner["live_bytes"] for owner in section["owners"]] == [40 * MIB, 8 * MIB]
    assert sorted(piece[1:3] for piece in section["map"]["pieces"]) == [[8 * MIB, 1], [40 * MIB, 0]]


def test_a_trace_that_does_not_fit_is_drawn_up_to_there():
    outcome = devpool("report", "-", "--json", "--limit", "44M", stdin=TRACE)
    assert "does not fit" in outcome.err and "44 MiB" in outcome.json["notes"][-1]
    assert outcome.json["sections"][0]["chart"]["mark_label"] == "out of memory"


def test_the_page_stays_small_and_keeps_a_brief_peak():
    rows = [row("allocate", i, 256 << i % 7) for i in range(1, 100_000)]
    rows[70_001:70_001] = [row("allocate", 1 << 40, 99 << 30), row("free", 1 << 40, 99 << 30)]
    trace = HEADER + "".join(rows[:70_001] + rows[70_003:])
    assert len(devpool("report", "-", "--output", "-", stdin=trace).out) < 300_000
    (section,) = devpool("report", "-", "--json", stdin=HEADER + "".join(rows)).json["sections"]
    assert max(point[0] for point in section["chart"]["points"]) > 99 << 30


def test_the_input_is_never_replaced(tmp_path):
    path = tmp_path / "job.csv"
    path.write_text(TRACE)
    assert "replace the input" in devpool("report", path, "--output", path, status=2).err


def test_a_trace_in_a_browser(tmp_path):
    page = devpool("report", EXAMPLE_TRACE, "--limit", "20G", "--output", "-").out
    found = in_browser(page, tmp_path)
    assert 0 < found["live"] <= found["reserved"] and found["limits"] == 1
    assert found["pieces"] > 20 and found["requests"] == 0
    assert "limit 20 GiB" in found["chart"] and " at 0x" in found["piece"]
    assert "simulated" in found["text"] and "Largest owners" in found["text"]


def test_a_snapshot_in_a_browser_keeps_text_as_text(host, tmp_path):
    path = tmp_path / "<img src=x>.json"
    puppet = host.start(DEVPOOL_STACKS="on")
    puppet.do(f"push {NASTY}", f"weights {4 * MIB}", f"snapshot {path}")
    found = in_browser(devpool("report", path, "--output", "-").out, tmp_path)
    assert found["foreign"] == 0 and path.name in found["text"]
    assert NASTY.replace("\udcff", "?") in found["piece"] and "make_tensor" in found["text"]


def test_what_explains_a_failure_is_drawn_above_the_live_bytes(host, tmp_path):
    group = {"DEVPOOL_GROUP": "team", "DEVPOOL_GROUP_GPU_LIMIT": "100M"}
    files = {"DEVPOOL_SNAPSHOT": f"{tmp_path}/job.json", "DEVPOOL_TRACE": f"{tmp_path}/job.csv"}
    host.start(**group).do(f"weights {70 * MIB}")
    puppet = host.start(**group, **files).do(f"weights {20 * MIB}")
    assert puppet.ask(f"weights {16 * MIB}") == 1
    puppet.finish()
    for ending, words in (("oom.json", "Who held the 100 MiB"), ("sim0.csv", "request of 16 MiB")):
        page = devpool("report", tmp_path / f"job.{puppet.pid}.{ending}", "--output", "-").out
        found = in_browser(page, tmp_path)
        assert len(set(found["tops"])) == 2 and words in found["text"]


def test_a_plan_in_a_browser(tmp_path):
    problem = "id,lower,upper,size\n</script><img src=x>,0,4,6144\nb,0,1,2048\n"
    page = devpool("plan", "-", "--capacity", "9K", "--report", "-", stdin=problem).out
    found = in_browser(page, tmp_path)
    (x, y, width, height), (x2, y2, width2, height2) = found["boxes"]
    assert (x2, y2 + height2, 4 * width2, 3 * height2) == pytest.approx((x, y, width, height))
    assert found["box"] == "</script><img src=x>\n6 KiB at offset 0\nalive from 0 to 4"
    assert found["foreign"] == 0 and found["limits"] == 1 and "optimal" in found["text"]


def test_a_saved_plan_is_drawn_as_it_is_and_its_fault_named(tmp_path):
    path = tmp_path / "plan.csv"
    path.write_text("id,lower,upper,size,offset\na,0,4,8,100\nb,2,3,8,104\n")
    model = devpool("report", path, "--json").json
    drawn = model["sections"][0]["plan"]
    assert drawn["boxes"] == [["a", "0 to 4", 0, 1, 100, 8], ["b", "2 to 3", 0.5, 0.75, 104, 8]]
    assert drawn["lower_bound"] == 16 and "'b' overlaps 'a'" in model["notes"][0]


def test_a_large_plan_s_page_stays_small(tmp_path):
    path = tmp_path / "problem.csv"
    rows = (f"{i},{i},{i + 1},{2 if i < 3000 else 1}\n" for i in range(30_000))
    path.write_text("id,lower,upper,size\n" + "".join(rows))
    assert len(devpool("report", path, "--output", "-").out) < 500_000
    drawn = devpool("report", path, "--json").json["sections"][0]["plan"]
    assert len(drawn["boxes"]) == 3000 and drawn["others"] == 27_000
    assert drawn["grid"][0] == " " * 48 + "#" * 432 and not drawn["grid"][-1].strip()
