"""Where a repeat's time goes."""

from collections.abc import Callable

import torch
from torch.profiler import DeviceType, ProfilerActivity

from benchmarks.stopwatch import now

SHOWN = 25


def profile(repeat: Callable[[], object], steps: int, seconds: float) -> str:
    """The costliest kernels, or on a CPU operators. `seconds` is what the repeat takes without the profiler."""
    gpu = torch.cuda.is_available()
    with torch.profiler.profile(activities=[ProfilerActivity.CUDA if gpu else ProfilerActivity.CPU]) as profiler:
        repeat()
        now()
    costs = [
        ((event.self_device_time_total if gpu else event.self_cpu_time_total) / 1e6, event.count, event.key)
        for event in profiler.key_averages()
        if (event.device_type == DeviceType.CUDA) == gpu and not event.is_user_annotation
    ]
    busy, calls = sum(cost[0] for cost in costs), sum(cost[1] for cost in costs)
    lines = [
        f"A step takes {1e3 * seconds / steps:.2f} ms. Its {calls / steps:,.0f} {'kernels' if gpu else 'operators'} "
        f"take {1e3 * busy / steps:.2f} ms, so the device is busy for {busy / seconds:.0%} of it.",
        "ms a step  share  calls a step",
    ]
    for spent, count, name in sorted(costs, reverse=True)[:SHOWN]:
        name = name.replace("at::native::", "").removeprefix("void ")[:110]
        lines.append(f"{1e3 * spent / steps:9.3f}  {spent / busy:5.1%}  {count / steps:7.1f}  {name}")
    return "\n".join(lines)
