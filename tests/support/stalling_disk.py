"""Runs a Python script on a disk whose fsync hangs while a file exists: FILE SCRIPT ARGUMENT..."""

import os
import runpy
import sys
import time

if __name__ == "__main__":
    _, stall, *sys.argv = sys.argv
    real_fsync = os.fsync

    def fsync(descriptor):
        while os.path.exists(stall):
            time.sleep(0.01)
        real_fsync(descriptor)

    os.fsync = fsync
    runpy.run_path(sys.argv[0], run_name="__main__")
