"""Calls a program's profiled entry function with a clock, for `Session.profile`."""

from __future__ import annotations

from dataclasses import dataclass

from onnx_strata.c.interface import Interface

FUNCTION = "net_timed"
"""It takes the ticks and the runs of each entry, as pairs of uint64_t, and then the arguments of `net_run`."""

_HOST_CLOCK = """\
#define _POSIX_C_SOURCE 199309L
#include <stdint.h>
#include <time.h>
static uint32_t read_clock(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint32_t)now.tv_sec * 1000000000u + (uint32_t)now.tv_nsec;
}
"""
_BOARD_CLOCK = """\
#include "board.h"
#define read_clock board_clock
"""
_CALLER = """\
#include "net.h"
int {function}(uint64_t *totals, {parameters}) {{
    net_profile profile = {{read_clock, {{0}}, {{0}}}};
    const int status = net_run_profiled(&profile, {arguments});
    for (int n = 0; n < NET_PROFILE_COUNT; n++) {{
        totals[2 * n] = profile.ticks[n];
        totals[2 * n + 1] = profile.runs[n];
    }}
    return status;
}}
"""


@dataclass(frozen=True)
class Timing:
    """One place where a kernel is called. `ticks` are nanoseconds on this machine, and instructions on a board."""

    kernel: str
    nodes: str
    ticks: int
    runs: int


def timed_caller(interface: Interface) -> bytes:
    clock = _BOARD_CLOCK if interface.settings.machine.counts_instructions else _HOST_CLOCK
    arguments = ", ".join(parameter.name for parameter in interface.parameters())
    caller = _CALLER.format(function=FUNCTION, parameters=", ".join(interface.declarations("net")), arguments=arguments)
    return (clock + caller).encode()
