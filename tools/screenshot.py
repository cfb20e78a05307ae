"""Make the pictures in docs/images: python tools/screenshot.py [report] [slow]

Needs chromium and chromedriver on the PATH, and torch for the second.
"""

import base64
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests" / "support"))

from browser import chromium, show  # noqa: E402
from jobs import sanitize, torchrun  # noqa: E402

WIDTH, MARGIN = 1200, 14
HANG = ("--ranks", "1024", "--entries", "20", "--fault", "missing-rank", "--culprit", "343")


def simulated_hang(folder: Path) -> Path:
    simulate = [sys.executable, ROOT / "benchmarks" / "make_dumps.py", *HANG, "dumps"]
    subprocess.run(simulate, cwd=folder, check=True)
    diagnose = [sys.executable, "-m", "commsan", "diagnose", "--format", "html", "dumps"]
    page = folder / "report.html"
    page.write_bytes(subprocess.run(diagnose, cwd=folder, stdout=subprocess.PIPE).stdout)
    return page


def slow_job(folder: Path) -> Path:
    return sanitize(torchrun(4, ROOT / "tools" / "slow_job.py"), folder).out / "report.html"


# What writes the page, and the first and last of its parts to show.
PICTURES = {"report": (simulated_hang, "body", "#waits"), "slow": (slow_job, "#timing", "#timing")}

if __name__ == "__main__":
    for name in sys.argv[1:] or PICTURES:
        write_page, *parts = PICTURES[name]
        with tempfile.TemporaryDirectory() as scratch, chromium() as browser:
            show(browser, write_page(Path(scratch)), width=WIDTH)
            first, last = (browser.find_element("css selector", part).rect for part in parts)
            top, bottom = max(first["y"] - MARGIN, 0), last["y"] + last["height"] + MARGIN
            area = {"x": 0, "y": top, "width": WIDTH, "height": bottom - top, "scale": 0.8}
            shot = browser.execute_cdp_cmd("Page.captureScreenshot", {"clip": area})
        (ROOT / "docs" / "images" / f"{name}.png").write_bytes(base64.b64decode(shot["data"]))
