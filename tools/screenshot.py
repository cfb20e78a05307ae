"""Make docs/images/report.png from a simulated hang: python tools/screenshot.py

Needs chromium and chromedriver on the PATH.
"""

import base64
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests" / "support"))

from browser import chromium, show  # noqa: E402

WIDTH = 1200
HANG = ("--ranks", "1024", "--entries", "20", "--fault", "missing-rank", "--culprit", "343")


def write_report(folder: Path) -> Path:
    simulate = [sys.executable, ROOT / "benchmarks" / "make_dumps.py", *HANG, "dumps"]
    subprocess.run(simulate, cwd=folder, check=True)
    diagnose = [sys.executable, "-m", "commsan", "diagnose", "--format", "html", "dumps"]
    page = folder / "report.html"
    page.write_bytes(subprocess.run(diagnose, cwd=folder, stdout=subprocess.PIPE).stdout)
    return page


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, chromium() as browser:
        show(browser, write_report(Path(scratch)), width=WIDTH)
        last = browser.find_element("id", "waits").rect
        area = {"x": 0, "y": 0, "width": WIDTH, "height": last["y"] + last["height"] + 14}
        shot = browser.execute_cdp_cmd("Page.captureScreenshot", {"clip": {**area, "scale": 0.8}})
    (ROOT / "docs" / "images" / "report.png").write_bytes(base64.b64decode(shot["data"]))
