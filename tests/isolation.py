"""Keeps Ray on this machine.

By default `ray.init()` aims a socket at a public DNS server to learn its own address, reports
usage, and asks the cloud metadata addresses which cloud it is on, even with usage stats off.
"""

import atexit
import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
_CLONE_NEWNET = 0x40000000


def keep_ray_local():
    """For this process and its children. Call it before anything imports Ray."""
    home = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    # That this file exists is what stops the metadata look-up.
    Path(home, "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    os.environ.update(
        HOME=home,
        USERPROFILE=home,
        XDG_CACHE_HOME=str(Path(home, ".cache")),
        RAY_ADDRESS="local",  # or it joins any cluster that is running, such as another test's
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="disabled://",  # or Ray reports that the stats are off
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on every system: use the loopback address
        PYTHONPATH=os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
    )
    # Where we may, also move to a network that has nothing but loopback.
    if (
        sys.platform == "linux"
        and shutil.which("ip")
        and not ctypes.CDLL(None).unshare(_CLONE_NEWNET)
    ):
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
