"""The page in Chromium. With PLACERD_SCREENSHOTS=FOLDER, each test leaves pictures of it there."""

import base64
import contextlib
import io
import itertools
import os
import re
import signal
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.support.cameras import HttpCamera
from tests.support.cluster import Cluster
from tests.support.serving import TOKEN, Http, address, colour_finder, saved, scene, server_process
from tests.support.system import require_program, unavailable

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

WIDTHS = {"phone": 375, "desktop": 1280}
MARKUP = "<img src=x onerror=alert(1)>"
WAIT_MS = 60_000
DROP = """([name, content]) => {
  const transfer = new DataTransfer();
  transfer.items.add(new File([Uint8Array.from(atob(content), (c) => c.charCodeAt(0))], name));
  const drop = new DragEvent("drop", { dataTransfer: transfer, bubbles: true, cancelable: true });
  document.querySelector("#try").dispatchEvent(drop);
}"""


@pytest.fixture(scope="module")
def browser():
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        unavailable("needs Playwright; run `make test-browser`")
    with sync_playwright() as playwright:
        program = require_program("chromium", package="chromium")
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture(scope="module")
def expect(browser):
    from playwright.sync_api import expect

    expect.set_options(timeout=WAIT_MS)
    return expect


def camera_of(picture):
    jpeg = saved(picture, "JPEG", quality=95)
    part = b"--edge\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n" % (
        len(jpeg),
        jpeg,
    )
    content_type = "multipart/x-mixed-replace;boundary=edge"
    return HttpCamera(content_type, lambda: itertools.repeat(part), gap_s=0.2)


class Site:
    """A head with a camera and a folder of upright pictures, and a peer."""

    def __init__(self, cluster):
        folder, self.cluster = cluster.folder, cluster
        (folder / "token").write_text(TOKEN)
        (folder / "drop").mkdir()
        scene((600, 900), red=(300, 500, 560, 860), blue=None).save(folder / "drop" / "<b>tall.png")
        self.camera = cluster.enter_context(camera_of(scene((640, 360))))
        self.peer = cluster.node("pi2")
        self.head = cluster.node(
            "pi1",
            pipeline={"model": colour_finder(folder / "finder.onnx", names=(MARKUP, "blue"))},
            source={"min_score": 0.1},
            sources={
                "door": {"uri": f"http://127.0.0.1:{self.camera.port}/"},
                "<i>drop": {"uri": folder / "drop", "loop": True, "max_fps": 1},
            },
            http={"listen": address(), "token_file": folder / "token"},
        )
        self.url = f"http://{self.head.config['http']['listen']}/"
        self.head.wait_for_peers("pi2")
        self.head.pin_split(1)
        Http(self.head.config["http"]["listen"]).with_token().wait()


@pytest.fixture(scope="module")
def site():
    with Cluster() as cluster:
        yield Site(cluster)


@contextlib.contextmanager
def visiting(browser, url, width, token=TOKEN):
    """A page, which must raise no error and ask nothing of any other address."""
    with browser.new_context(viewport={"width": width, "height": 800}) as context:
        page, faults = context.new_page(), []
        page.set_default_timeout(WAIT_MS)
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on(
            "console", lambda line: "Content Security" in line.text and faults.append(line.text)
        )
        page.on("request", lambda r: r.url.startswith((url, "data:")) or faults.append(r.url))
        page.goto(url)
        if token:
            log_in(page, token)
        yield page
        assert not faults
        assert page.evaluate("document.documentElement.scrollWidth") <= width


@pytest.fixture(params=WIDTHS)
def width(request):
    return WIDTHS[request.param]


@pytest.fixture
def page(browser, site, width):
    with visiting(browser, site.url, width) as page:
        yield page


def log_in(page, token):
    page.get_by_label("Token").fill(token)
    page.get_by_role("button", name="Open").click()


def photograph(page, name):
    if folder := os.environ.get("PLACERD_SCREENSHOTS"):
        for scheme in ("dark", "light"):
            page.emulate_media(color_scheme=scheme)
            path = Path(folder, f"{name}-{page.viewport_size['width']}-{scheme}.png")
            page.screenshot(path=path, full_page=True)


def source(page, name):
    return page.locator(".source").filter(has=page.get_by_role("heading", name=name, exact=True))


def assert_box_lies_on_the_red(card):
    """Compares the box that is drawn with the red pixels of a screenshot."""
    card.locator(".box").first.wait_for()
    card.scroll_into_view_if_needed()
    drawn = card.evaluate(
        "card => [...card.querySelectorAll('.box')].at(-1).getBoundingClientRect()"
    )
    pixels = np.asarray(Image.open(io.BytesIO(card.page.screenshot())).convert("RGB"))
    rows, columns = np.nonzero((pixels[..., 0] > 200) & (pixels[..., 1:].max(axis=2) < 60))
    area = card.bounding_box()
    inside = (area["x"] <= columns) & (columns < area["x"] + area["width"])
    inside &= (area["y"] <= rows) & (rows < area["y"] + area["height"])
    rows, columns = rows[inside], columns[inside]
    seen = [columns.min(), rows.min(), columns.max(), rows.max()]
    assert [drawn[edge] for edge in ("left", "top", "right", "bottom")] == pytest.approx(
        seen, abs=7
    )


def test_the_token_is_asked_for_and_a_wrong_one_refused(browser, site, width, expect):
    with visiting(browser, site.url, width, token=None) as page:
        for wrong in ("not the token ✓", "0123456789abcdeX"):
            log_in(page, wrong)
            expect(page.get_by_role("alert")).to_have_text("That token is wrong.")
        photograph(page, "token")
        assert "pi1" not in page.content()
        log_in(page, TOKEN)
        expect(page.locator("h1")).to_have_text("pi1")
        page.reload()
        page.get_by_role("button", name="Forget the token").click()
        expect(page.get_by_label("Token")).to_be_visible()


def test_boxes_lie_on_their_objects_and_names_stay_text(page, expect):
    assert_box_lies_on_the_red(source(page, "door"))
    assert_box_lies_on_the_red(source(page, "<i>drop"))
    expect(source(page, "door").locator(".box span")).to_have_text(["blue 20%", f"{MARKUP} 90%"])
    expect(source(page, "door")).to_contain_text(re.compile(r"[1-5]\.\d frames/s"))
    expect(source(page, "<i>drop")).to_contain_text("<b>tall.png")


def test_the_boards_the_path_and_the_reason_show(page, expect):
    expect(page.locator(".board h3")).to_have_text(["pi1", "pi2"])
    expect(page.locator(".board").first).to_contain_text("limit 75 °C")
    expect(page.locator(".stage b")).to_have_text(["pi1", "pi2"])
    expect(page.locator(".hop")).to_contain_text("Mbit/s")
    expect(page.locator(".why")).to_contain_text("pinned")
    expect(page.locator(".changes li").first).to_contain_text("cut after block 1, from pi1 to pi2")
    expect(page.locator(".chart .change").first).to_be_attached()
    photograph(page, "running")


def test_a_dropped_picture_gets_its_result(page, expect):
    card, exif = page.locator("#try"), Image.Exif()
    exif[0x0112] = 6
    turned = saved(scene(blue=None).rotate(90, expand=True), "JPEG", exif=exif, quality=95)
    expect(card).to_be_visible()
    page.evaluate(DROP, ["<u>phone.jpg", base64.b64encode(turned).decode()])
    expect(card).to_contain_text(f"{MARKUP} × 1")
    expect(card).to_contain_text("<u>phone.jpg")
    assert_box_lies_on_the_red(card)
    photograph(page, "tried")
    notes = {"name": "notes.jpg", "mimeType": "image/jpeg", "buffer": b"words"}
    page.locator("#try-file").set_input_files(notes)
    expect(card).to_contain_text("not a picture")
    expect(card.locator(".box")).to_have_count(0)


def test_stale_data_are_marked_and_the_page_recovers(page, site, expect):
    expect(page.locator("h1")).to_have_text("pi1")
    server = server_process(site.head)
    server.send_signal(signal.SIGSTOP)
    try:
        expect(page.locator("#notice")).to_contain_text("The node does not answer. What you see is")
        photograph(page, "stale")
    finally:
        server.kill()
    expect(page.locator("#notice")).to_be_hidden()
    expect(page.get_by_role("status")).not_to_have_text("Stale")


def test_data_that_cannot_be_drawn_do_not_stop_the_page(browser, site, expect):
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(site.url)
        log_in(page, TOKEN)
        expect(page.locator("h1")).to_have_text("pi1")
        page.route("**/page/state?*", lambda route: route.fulfill(json={"samples": []}))
        expect(page.locator("#notice")).to_contain_text("cannot show")
        page.unroute_all()
        expect(page.locator("#notice")).to_be_hidden()


def test_a_page_on_another_site_reads_nothing(browser, cluster):
    head = cluster.node("pi1", http={"listen": address()})
    url = f"http://{head.config['http']['listen']}/"
    Http(head.config["http"]["listen"]).wait("/page/state")
    attempt = "([url, mode]) => fetch(url, { mode }).then((reply) => reply.status, () => 'refused')"
    with (
        HttpCamera("text/html", lambda: [b"<p>another site"]) as other,
        browser.new_context() as visit,
    ):
        page = visit.new_page()
        page.goto(f"http://localhost:{other.port}/")
        for mode in ("cors", "no-cors"):
            assert page.evaluate(attempt, [f"{url}page/state", mode]) == "refused"
        page.goto(url)
        assert page.evaluate(attempt, [f"{url}page/state", "cors"]) == 200


def test_a_node_without_a_camera_or_a_model_says_how_to_add_one(browser, cluster, width, expect):
    model = {"model": colour_finder(cluster.folder / "finder.onnx")}
    for name, pipeline, advice in (
        ("bare", {}, "pipeline.model"),
        ("blind", model, "No camera yet"),
    ):
        listen = cluster.node(name, pipeline=pipeline, http={"listen": address()}).config["http"][
            "listen"
        ]
        Http(listen).wait("/page/state")
        with visiting(browser, f"http://{listen}/", width, token=None) as page:
            expect(page.get_by_text(advice)).to_be_visible()
            photograph(page, name)


def test_a_peers_death_and_a_cameras_failure_show(browser, site, expect):
    with contextlib.ExitStack() as visits:
        pages = [visits.enter_context(visiting(browser, site.url, w)) for w in WIDTHS.values()]
        for page in pages:
            expect(page.locator(".board")).to_have_count(2)
            expect(source(page, "door").locator(".box")).to_have_count(2)
        site.peer.stop(signal.SIGKILL)
        site.camera.__exit__()
        for page in pages:
            expect(page.locator(".board.gone")).to_contain_text("pi2")
            expect(page.locator(".stage b")).to_have_text(["pi1"])
            expect(source(page, "door")).to_contain_text("Down")
            expect(page.locator("#problems")).to_contain_text("Check that the camera is on")
            expect(page.get_by_role("status")).to_contain_text("problem")
            photograph(page, "trouble")
