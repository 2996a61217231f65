"""The OpenCL engine: which devices, and which checks on them.

It runs as a process of its own, so that a driver that hangs or crashes does not take the report with it.
"""

import itertools
import platform
import sys
from collections.abc import Callable, Iterator
from functools import partial

import pyopencl as cl

from whynan.base.schema import Json
from whynan.burn import opencl_checks as checks
from whynan.burn.opencl_rig import Rig
from whynan.probe.core.base.errors import NotRun
from whynan.probe.core.base.job_server import serve
from whynan.probe.core.burn.schedule import Burn, Check


def perform(job: str, request: Json, publish: Callable[[Json], None]) -> Json:
    devices = _choose(request["devices"])
    planned = [check for name, device in devices.items() for check in _checks_on(name, Rig.of(device))]
    for source, target in itertools.permutations(devices, 2):
        set_up = partial(checks.copy_between, devices[source], devices[target])
        apart = devices[source].platform != devices[target].platform
        planned.append(Check("link", "copy", (source, target), set_up, optional=apart))
    software = {"system": f"{platform.system()} {platform.machine()}", "pyopencl": cl.VERSION_TEXT}
    for name, device in devices.items():
        software[f"{name} driver"] = f"{device.platform.name} {device.driver_version}"
    described = [
        {"device": name, "name": device.name.strip(), "uuid": None, "is_cpu": Rig.of(device).is_cpu}
        for name, device in devices.items()
    ]
    return Burn(planned, {"software": software, "devices": described}, publish).run(request["seconds"])


def _checks_on(name: str, rig: Rig) -> Iterator[Check]:
    here = (name,)
    yield Check("link", "copy from the host", here, partial(checks.copy_from_host, rig))
    yield Check("link", "copy to the host", here, partial(checks.copy_to_host, rig))
    yield Check("memory", "memory patterns", here, partial(checks.patterns, rig))
    for problem, dtype in itertools.product(checks.PROBLEMS, ("float32", "float16", "float64")):
        yield Check(
            "compute", problem.replace("_", " "), here, partial(checks.known_answer, rig, problem, dtype), dtype
        )
    yield Check("load", "sustained matmul", here, partial(checks.load, rig), "float32")


def _choose(asked: list[str]) -> dict[str, cl.Device]:
    try:
        found = [device for each in cl.get_platforms() for device in each.get_devices()]
    except cl.Error:
        found = []
    if not found:
        raise NotRun("OpenCL finds no device. Install your card's OpenCL driver; `clinfo` lists what is there.")
    named = {f"opencl:{index}": device for index, device in enumerate(found)}
    if not asked:
        return {name: device for name, device in named.items() if not device.type & cl.device_type.CPU} or named
    wanted = [f"opencl:{name}" if name.isdigit() else name for name in asked]
    for name in wanted:
        if name not in named:
            listed = ", ".join(f"{each} ({device.name.strip()})" for each, device in named.items())
            raise NotRun(f"There is no device {name} here. OpenCL has {listed}.")
    return {name: named[name] for name in wanted}


if __name__ == "__main__":
    serve(perform, sys.argv[1:])
