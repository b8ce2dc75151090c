"""Runs a command with a /dev/shm of its own, so that no neighbour's file is taken for its leak.

What /dev/shm holds already, such as a model, stays in view. Standard library only.
"""

import ctypes
import os
import sys

_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_NO_SUID_OR_DEVICES, _BIND, _RECURSIVE, _SLAVE = 0x6, 0x1000, 0x4000, 0x80000
_SHM = "/dev/shm"
_libc = ctypes.CDLL(None, use_errno=True)


def main() -> None:
    status, entries = os.statvfs(_SHM), os.listdir(_SHM)
    _unshare()
    _mount("none", "/", _RECURSIVE | _SLAVE)
    shared = os.open(_SHM, os.O_RDONLY)
    size = f"size={status.f_blocks * status.f_frsize},mode=1777"
    _mount("shm", _SHM, _NO_SUID_OR_DEVICES, b"tmpfs", size.encode())
    for name in entries:
        _keep(f"/proc/self/fd/{shared}/{name}", f"{_SHM}/{name}")
    os.execv(sys.argv[1], sys.argv[1:])


def _unshare() -> None:
    if _libc.unshare(_NEW_MOUNTS) == 0:
        return
    # CUDA makes this device with a setuid helper, which does not work in a user namespace.
    if os.path.exists("/dev/nvidiactl") and not os.path.exists("/dev/nvidia-uvm"):
        raise OSError("the GPUs' devices are incomplete")
    user, group = os.geteuid(), os.getegid()
    if user == 0:  # root would lose its rights over other users' files
        raise OSError("mounts are not allowed")
    _check(_libc.unshare(_NEW_USER | _NEW_MOUNTS))
    maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
    for name, content in maps.items():
        with open(f"/proc/self/{name}", "w") as file:
            file.write(content)


def _keep(source: str, place: str) -> None:
    try:
        if os.path.islink(source):
            os.symlink(os.readlink(source), place)
            return
        os.mkdir(place) if os.path.isdir(source) else os.mknod(place)
        _mount(source, place, _BIND | _RECURSIVE)
    except OSError:  # it has just gone
        pass


def _mount(
    source: str, place: str, flags: int, kind: "bytes | None" = None, data: "bytes | None" = None
) -> None:
    _check(_libc.mount(os.fsencode(source), os.fsencode(place), kind, ctypes.c_ulong(flags), data))


def _check(result: int) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


if __name__ == "__main__":
    main()
