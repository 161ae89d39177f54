"""A real `tensorboard` on loopback, seen through headless Chromium."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
PATIENCE_SECONDS = 60


@contextlib.contextmanager
def tensorboard(log_dir):
    """Yields its address."""
    command = [sys.executable, "-m", "tensorboard.main", f"--logdir={log_dir}", "--host=127.0.0.1", "--port=0"]
    with tempfile.TemporaryDirectory() as folder, Path(folder, "output").open("w") as output:
        server = subprocess.Popen(
            command, stdout=output, stderr=output, env=os.environ | {"TMPDIR": folder}, start_new_session=True
        )
        try:
            deadline = time.monotonic() + PATIENCE_SECONDS
            while not (found := re.search(r"http://127\.0\.0\.1:\d+/", said := Path(output.name).read_text())):
                assert server.poll() is None, said
                assert time.monotonic() < deadline, said
                time.sleep(0.1)
            yield found[0]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)  # With its data server.
            server.wait()


@contextlib.contextmanager
def page_at(address, width=1280, height=800):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        try:
            page = browser.new_page(viewport={"width": width, "height": height})
            page.set_default_timeout(PATIENCE_SECONDS * 1000)
            page.goto(address)
            yield page
        finally:
            browser.close()


def open_tab(page, name):
    page.locator(f"[data-plugin-id={name}]").first.click()
