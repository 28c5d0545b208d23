"""Runs image programs, each started once for many files."""

import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager

from support.harness import PROJECT, run

IMAGEJ_JAR = os.environ.get("IMAGEJ_JAR", "/usr/share/java/ij.jar")
BIOFORMATS_JAR = PROJECT / "target/tools/bioformats/bioformats/jars/bioformats_package.jar"


@contextmanager
def display():
    """Starts an X server, and gives the environment in which programs use it."""
    # The server picks a free number itself, so that tests which run at once cannot take the same.
    # Without -noreset it restarts after each program, and turns away one that connects meanwhile.
    command = ["Xvfb", "-displayfd", "1", "-noreset", "-nolisten", "tcp", "-screen", "0", "640x480x24"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            yield os.environ | {"DISPLAY": f":{int(server.stdout.readline())}"}
        finally:
            server.terminate()


def imagej_macro(macro, scratch):
    """Runs a macro in ImageJ, and returns what it printed."""
    (scratch / "macro.ijm").write_text(f'{macro}\nprint("finished");')
    java = ["java", f"-Duser.home={scratch}", "-Dfile.encoding=UTF-8", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]
    # Two JVMs that start together can contend for a file in /tmp/hsperfdata_*, and one then prints a warning.
    java.append("-XX:-UsePerfData")
    # An error in a macro opens a dialog, which nobody closes.
    command = ["timeout", "200", *java, "-jar", IMAGEJ_JAR, "-batch", scratch / "macro.ijm"]
    with display() as environment:
        done = run(*command, status=None, timeout=240, env=environment)
    assert "finished" in done.stdout, done.stdout[-2000:] + done.stderr
    return done.stdout


def drive(driver, jobs, *arguments):
    """Runs a script of programs/drivers in a process of its own, and returns its answer to each job."""
    script = PROJECT / f"tests/programs/drivers/{driver}.py"
    done = run(sys.executable, "-P", script, *arguments, input=json.dumps(jobs, default=str), timeout=240)
    return json.loads(done.stdout.splitlines()[-1])


def manual_table():
    """From the table that opens docs/programs.md: the files that each program opens, and those that it saves."""
    table = re.search(r"(^\|.*\n)+", (PROJECT / "docs/programs.md").read_text(), re.MULTILINE).group()
    rows = [line.strip("|").split("|") for line in table.splitlines()[2:]]
    return {
        re.sub(r"\[(.*)\].*", r"\1", program.strip()): (re.findall("`(.*?)`", opens), re.findall("`(.*?)`", saves))
        for program, opens, saves in rows
    }
