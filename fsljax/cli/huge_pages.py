"""Enables transparent huge pages in glibc's allocator.

On a CPU, XLA allocates its temporary buffers again on every call, and page faults on small pages take a quarter of the
run time. glibc reads the tunable for huge pages only at process start.
"""

import os
import platform
import sys

_TUNABLE = "glibc.malloc.hugetlb"


def restart_with_huge_pages() -> None:
    """Re-executes this process with the tunable set.

    Does nothing if the tunable is already set, the C library is not glibc, or another program such as a notebook
    kernel owns the process.
    """
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    is_main_program = sys.orig_argv[1:] in (sys.argv, ["-m", "fsljax.main", *sys.argv[1:]])
    if is_main_program and _TUNABLE not in tunables and platform.libc_ver()[0] == "glibc":
        environment = {**os.environ, "GLIBC_TUNABLES": f"{tunables}:{_TUNABLE}=1".lstrip(":")}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
