"""This machine's NVIDIA cards, as the driver's management library reports them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pynvml

# The driver answers for these states with an error, to any question about the card.
_FAULTS = {pynvml.NVML_ERROR_GPU_IS_LOST: "lost", pynvml.NVML_ERROR_RESET_REQUIRED: "reset_required"}
_NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
_SLOWDOWNS = {
    "hardware_slowdown": pynvml.nvmlClocksThrottleReasonHwSlowdown,
    "power_brake": pynvml.nvmlClocksThrottleReasonHwPowerBrakeSlowdown,
    "thermal_slowdown": pynvml.nvmlClocksThrottleReasonHwThermalSlowdown
    | pynvml.nvmlClocksThrottleReasonSwThermalSlowdown,
}


@dataclass(frozen=True)
class Card:
    index: int
    name: str
    uuid: str | None = None
    serial: str | None = None
    temperature: int | None = None
    # Only those that the card keeps: a missing counter is not a zero.
    error_counters: dict[str, int] = field(default_factory=dict)
    capability: str | None = None
    states: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Driver:
    version: str | None = None
    cards: list[Card] = field(default_factory=list)
    # Why a driver that is installed did not answer.
    failure: str | None = None


def read_cards() -> list[Card]:
    return read_driver().cards


def read_driver() -> Driver:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        return Driver(failure=None if error.value in _NO_DRIVER else str(error))
    try:
        cards = [_read_card(index) for index in range(pynvml.nvmlDeviceGetCount())]
        return Driver(pynvml.nvmlSystemGetDriverVersion(), cards)
    except pynvml.NVMLError as error:
        return Driver(failure=str(error))
    finally:
        pynvml.nvmlShutdown()


def _read_card(index: int) -> Card:
    states: dict[str, int] = {}

    def ask(question: Callable[..., Any], *arguments: object) -> Any:
        try:
            return question(*arguments)
        except pynvml.NVMLError as error:
            if error.value in _FAULTS:
                states[_FAULTS[error.value]] = 1
        except UnicodeDecodeError:  # some drivers under WSL return garbage for a name
            pass
        return None

    handle = ask(pynvml.nvmlDeviceGetHandleByIndex, index)
    if handle is None:
        return Card(index, "unreadable card", states=states)

    def ecc_errors(kind: int, period: int) -> Any:
        return ask(pynvml.nvmlDeviceGetTotalEccErrors, handle, kind, period)

    def ask_either(new: str, old: str, *arguments: object) -> Any:
        """Older drivers and bindings lack the new call, and those of CUDA 14 refuse the old one."""
        answers = (ask(getattr(pynvml, name), handle, *arguments) for name in (new, old) if hasattr(pynvml, name))
        return next((answer for answer in answers if answer is not None), None)

    _, remapped, remap_pending, remap_failed = ask(pynvml.nvmlDeviceGetRemappedRows, handle) or [None] * 4
    counters = {
        "ecc_corrected": ecc_errors(pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, pynvml.NVML_VOLATILE_ECC),
        "ecc_uncorrected": ecc_errors(pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC),
        "rows_remapped": remapped,
        "pcie_replays": ask(pynvml.nvmlDeviceGetPcieReplayCounter, handle),
    }
    ecc_mode = ask(pynvml.nvmlDeviceGetEccMode, handle)
    reasons = ask_either("nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons") or 0
    readings = {
        "ecc_off": ecc_mode and not ecc_mode[0],
        "ecc_uncorrected_ever": ecc_errors(pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_AGGREGATE_ECC),
        "remap_pending": remap_pending,
        "remap_failed": remap_failed,
        "retirement_pending": ask(pynvml.nvmlDeviceGetRetiredPagesPendingStatus, handle),
        "core_offset": ask(pynvml.nvmlDeviceGetGpcClkVfOffset, handle),
        "memory_offset": ask(pynvml.nvmlDeviceGetMemClkVfOffset, handle),
        "link_width": ask(pynvml.nvmlDeviceGetCurrPcieLinkWidth, handle),
        "most_link_width": ask(pynvml.nvmlDeviceGetMaxPcieLinkWidth, handle),
        **{name: bool(reasons & mask) for name, mask in _SLOWDOWNS.items()},
    }
    states.update({name: int(value) for name, value in readings.items() if value and value > 0})
    capability = ask(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
    return Card(
        index,
        name=ask(pynvml.nvmlDeviceGetName, handle) or "unreadable card",
        uuid=ask(pynvml.nvmlDeviceGetUUID, handle),
        serial=ask(pynvml.nvmlDeviceGetSerial, handle),
        temperature=ask_either("nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature", pynvml.NVML_TEMPERATURE_GPU),
        error_counters={name: value for name, value in counters.items() if value is not None},
        capability=capability and "{}.{}".format(*capability),
        states=states,
    )
