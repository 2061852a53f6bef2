"""Every cause that the doctor knows in a log, as data."""

from firstlight.doctor.catalogue import driver, install, kernels, launch, memory, model, unknown

AREAS = {
    "Kernels": kernels.ENTRIES,
    "Driver": driver.ENTRIES,
    "Install": install.ENTRIES,
    "Memory": memory.ENTRIES,
    "Model": model.ENTRIES,
    "Launch": launch.ENTRIES,
    "Other": unknown.ENTRIES,
}
ENTRIES = {entry.cause: entry for entries in AREAS.values() for entry in entries}
AREA_OF = {entry.cause: area for area, entries in AREAS.items() for entry in entries}
