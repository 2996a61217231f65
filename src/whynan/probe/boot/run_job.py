"""Runs one of the probe's jobs in an interpreter that has no whynan: `python run_job.py JOB REQUEST FOLDER`."""

import importlib
import os
import sys

if __name__ == "__main__":
    boot_folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != boot_folder]
    package = sys.modules["_whynan_probe"] = type(sys)("_whynan_probe")
    package.__path__ = [os.path.dirname(boot_folder)]
    serve = importlib.import_module("_whynan_probe.core.base.job_server").serve
    serve(importlib.import_module("_whynan_probe.jobs").perform, sys.argv[1:])
