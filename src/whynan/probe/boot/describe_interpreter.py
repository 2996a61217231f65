"""Say what this interpreter has installed, or what one framework loads: describe_interpreter.py SUBJECT ANSWER_FILE

It runs on Python 2.7 and later. Each fact is written as soon as it is known, since the next question may crash.
"""

# Annotations and newer syntax would not parse there.
# mypy: allow-untyped-defs, disable-error-code=var-annotated
# ruff: noqa: UP028, UP031, UP036

import ctypes
import importlib
import json
import os
import platform
import re
import sys

FRAMEWORKS = ("torch", "tensorflow", "megengine", "jax")


def packages():
    yield "python", platform.python_version()
    folders = [folder for folder in sys.path if os.path.isdir(folder) and os.access(folder, os.R_OK)]
    entries = [entry for folder in folders for entry in os.listdir(folder)]
    records = [re.match(r"(.+?)-(\d[^-]*).*\.(?:dist|egg)-info$", entry) for entry in entries]
    # The first folder on the path wins, as it does for an import.
    versions = {record.group(1).lower().replace("_", "-"): record.group(2) for record in reversed(records) if record}
    yield "packages", sorted(name + "==" + version for name, version in versions.items())
    yield "frameworks", [name for name in FRAMEWORKS if is_importable(name, entries)]


def is_importable(name, entries):
    if sys.version_info[0] == 2:
        return name in entries
    spec = importlib.import_module("importlib.util").find_spec(name)
    # A folder without code, as an uninstall can leave, has no origin.
    return spec is not None and spec.origin not in (None, "namespace")


def torch_facts(torch):
    cuda, hip = torch.version.cuda, getattr(torch.version, "hip", None)
    yield "cuda", cuda
    yield "rocm", hip
    yield "cpu_build", not (cuda or hip) and "yes"
    if not torch.cuda.is_available():
        return
    yield "cuda_works", "yes"
    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    yield "gpus", [(card.name, cuda and "%d.%d" % (card.major, card.minor)) for card in cards]
    if hip:
        yield "gfx", " ".join(sorted({getattr(card, "gcnArchName", "") for card in cards}))
        return
    if hasattr(torch.cuda, "get_arch_list"):
        yield "arches", " ".join(torch.cuda.get_arch_list())
    yield "cudnn", torch.backends.cudnn.version()


def tensorflow_facts(tensorflow):
    if not tensorflow.test.is_built_with_cuda():
        yield "cpu_build", "yes"
        return
    build = getattr(tensorflow.sysconfig, "get_build_info", dict)()
    yield "cuda", str(build.get("cuda_version", "")).replace("64_", "")
    yield "cudnn", str(build.get("cudnn_version", "")).replace("64_", "")
    devices = getattr(getattr(tensorflow, "config", None), "experimental", None)
    # Listing the cards loads the CUDA libraries, and takes none of their memory.
    if devices and hasattr(devices, "list_physical_devices") and devices.list_physical_devices("GPU"):
        yield "cuda_works", "yes"


def megengine_facts(megengine):
    tag = re.search(r"cu(\d+)", megengine.__version__)
    yield "cuda", tag and tag.group(1)


def mapped_libraries():
    """The cuDNN in this process, which need not be the one that the framework was built with."""
    if not os.path.exists("/proc/self/maps"):
        return
    with open("/proc/self/maps") as maps:
        path = re.search(r"/.*/libcudnn\.so[.\d]*$", maps.read(), re.MULTILINE)
    if path:
        get_version = ctypes.CDLL(path.group(0)).cudnnGetVersion
        get_version.restype = ctypes.c_size_t
        yield "cudnn", get_version()


def framework(name):
    module = importlib.import_module(name)
    yield name, str(module.__version__)
    details = {"torch": torch_facts, "tensorflow": tensorflow_facts, "megengine": megengine_facts}
    for facts in (details[name](module) if name in details else (), mapped_libraries()):
        for fact in facts:
            yield fact


def main(subject, answer_path):
    boot_folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != boot_folder]
    with open(answer_path, "w") as answer:

        def tell(fact, value):
            answer.write(json.dumps({fact: value}) + "\n")
            answer.flush()

        try:
            for fact, value in packages() if subject == "packages" else framework(subject):
                tell(fact, value)
        except BaseException as error:
            tell("error", type(error).__name__ + ": " + str(error).strip()[:300].rstrip("."))
    os._exit(0)  # a framework's threads can keep the interpreter from ending


if __name__ == "__main__":
    main(*sys.argv[1:])
