"""In place of pdsh: runs the node's command here, with as bare an environment as a login over ssh has."""

import os
import sys

command = " ".join(sys.argv[sys.argv.index("-w") + 2 :]).replace("%n", "0")
os.execve("/bin/sh", ["sh", "-c", command], {name: os.environ[name] for name in ("PATH", "HOME", "DS_ACCELERATOR")})
