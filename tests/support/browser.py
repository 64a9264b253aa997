"""Headless Chromium, driven over its DevTools pipe. It opens no port and can resolve no host."""

import base64
import contextlib
import json
import os
import select
import shutil
import subprocess

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
PAPERS = {"A4": (8.27, 11.69), "Letter": (8.5, 11)}  # In inches.
FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"),
    "--remote-debugging-pipe",
    *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
]
PATIENCE = 120  # Seconds, for any one answer.
# Two frames, after which the page has handled what was queued for it.
SETTLED = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(() => setTimeout(done))))"


@contextlib.contextmanager
def chromium(profile):
    """Start the browser, and yield a ``Tab``."""
    # Chromium reads commands from descriptor 3, and answers on descriptor 4.
    script = 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1'
    command = ["sh", "-c", script, "sh", CHROMIUM, *FLAGS, f"--user-data-dir={profile}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        try:
            yield Tab(process)
        finally:
            process.terminate()


class Tab:
    """One tab, which is used with a real mouse and keyboard. An error in the page's script fails the test."""

    def __init__(self, process):
        self._process, self._unread, self._sent, self._session = process, b"", 0, {}
        self._events = []
        target = self.send("Target.createTarget", url="about:blank")
        self._session = self.send("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Runtime", "Log"):
            self.send(f"{domain}.enable")
        self.send("Emulation.setFocusEmulationEnabled", enabled=True)

    def _read(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], PATIENCE)[0], "Chromium does not answer"
            data = self._process.stdout.read(1 << 20)
            assert data, "Chromium has ended"
            self._unread += data
        text, _, self._unread = self._unread.partition(b"\0")
        message = json.loads(text)
        self._events.append(message.get("method"))
        assert message.get("method") != "Runtime.exceptionThrown", message
        assert message.get("params", {}).get("entry", {}).get("level") != "error", message
        return message

    def send(self, method, **params):
        self._sent += 1
        request = {"id": self._sent, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        while (message := self._read()).get("id") != self._sent:
            pass
        assert "error" not in message, message
        return message["result"]

    def _until(self, event, method, **params):
        self._events.clear()
        self.send(method, **params)
        while event not in self._events:
            self._read()
        self.value(SETTLED)

    def value(self, expression):
        """Return the value of some JavaScript."""
        answer = self.send("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def open(self, address, *, width=1200, height=800, scheme="light", media=""):
        """Load a page afresh, as when a link to it is followed from elsewhere."""
        self.send(
            "Emulation.setDeviceMetricsOverride",
            width=width,
            height=height,
            deviceScaleFactor=1,
            mobile=False,
        )
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.send("Emulation.setEmulatedMedia", media=media, features=features)
        for each in ("about:blank", address):
            self._until("Page.loadEventFired", "Page.navigate", url=each)

    def reload(self):
        self._until("Page.loadEventFired", "Page.reload")

    def back(self, entries=1):
        """Go back in the history, or forward for a negative number."""
        self.value(
            f"new Promise((done) => {{ addEventListener('popstate', () => done()); history.go({-entries}); }})"
        )
        self.value(SETTLED)

    def each(self, selector, expression="each.innerText"):
        """Return an expression's value for each element that matches."""
        return self.value(
            f"[...document.querySelectorAll({json.dumps(selector)})].map((each) => {expression})"
        )

    def text(self, selector):
        return self.each(selector)[0]

    def click(self, selector):
        x, y = self.value(f"""{{
            const element = document.querySelector({json.dumps(selector)});
            element.scrollIntoView({{ block: "center" }});
            const box = element.getClientRects()[0];
            [box.x + box.width / 2, box.y + box.height / 2];
        }}""")
        for kind in ("mousePressed", "mouseReleased"):
            self.send("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)
        self.value(SETTLED)

    def type(self, selector, text):
        """Replace a field's text."""
        self.each(selector, "each.select() || each.focus()")
        self.send("Input.insertText", text=text)

    def screenshot(self, **options):
        return base64.b64decode(self.send("Page.captureScreenshot", **options)["data"])

    def pdf(self, paper):
        width, height = PAPERS[paper]
        return base64.b64decode(self.send("Page.printToPDF", paperWidth=width, paperHeight=height)["data"])
