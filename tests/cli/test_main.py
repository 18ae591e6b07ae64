import re
import subprocess
import sys


def test_top_level_help_describes_every_subcommand():
    command = [sys.executable, "-m", "keyrail", "--help"]
    overview = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    for name in ("acl", "call", "copy", "doctor", "mcp", "run", "serve"):
        assert re.search(rf" {name} +[A-Z]", overview)
