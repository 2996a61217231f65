"""Runs one of the probe's jobs in an interpreter that has no whynan: `python run_job.py JOB REQUEST RESULT`."""

import importlib
import json
import os
import sys

if __name__ == "__main__":
    boot_folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != boot_folder]
    package = sys.modules["_whynan_probe"] = type(sys)("_whynan_probe")
    package.__path__ = [os.path.dirname(boot_folder)]
    job, request, result_path = sys.argv[1:]
    result = importlib.import_module("_whynan_probe.jobs").perform(job, json.loads(request))
    with open(result_path, "w", encoding="utf-8") as file:
        json.dump(result, file)
