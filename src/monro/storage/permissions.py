"""Decides whether only the current user, and the system's administrators, can modify a file or directory."""

import os
import re
import stat
import sys

# SDDL's aliases of the system account, the administrators, the creator and the owner.
_TRUSTED_ALIASES = frozenset({"SY", "BA", "CO", "OW"})
_READ_RIGHTS = re.compile(r"(FR|FX|GR|GX|RC)*")
_READ_MASK = 0xA01200A9  # The same rights as bits.


def is_private_descriptor(descriptor: str, user: str) -> bool:
    """Return whether a Windows security `descriptor`, in SDDL, lets no account but `user` and administrators write."""
    match = re.fullmatch(r"O:([\w-]+)D:(?:P|AR|AI)*((?:\([^()]*\))+)", descriptor)
    trusted_accounts = {user, *_TRUSTED_ALIASES}
    if not match or match[1] not in trusted_accounts:
        return False
    for entry in match[2][1:-1].split(")("):
        entry_type, _, rights, _, _, account = entry.split(";")[:6]
        is_read_only = not int(rights, 16) & ~_READ_MASK if rights.startswith("0x") else _READ_RIGHTS.fullmatch(rights)
        if not (entry_type == "D" or is_read_only or account in trusted_accounts):
            return False
    return True


if sys.platform == "win32":
    import ctypes
    from ctypes import byref, c_ulong, c_void_p, c_wchar_p
    from functools import cache

    _OWNER, _OWNER_AND_ACCESS_LIST, _FILE_OBJECT, _SDDL_REVISION, _TOKEN_QUERY, _TOKEN_USER = 1, 5, 1, 1, 8, 1
    _advapi, _kernel = ctypes.WinDLL("advapi32", use_last_error=True), ctypes.WinDLL("kernel32")

    def _check_call(succeeded: int) -> None:
        if not succeeded:
            raise ctypes.WinError(ctypes.get_last_error())

    def _format_descriptor(descriptor: object, parts: int) -> str:
        text, convert = c_wchar_p(), _advapi.ConvertSecurityDescriptorToStringSecurityDescriptorW
        _check_call(convert(descriptor, _SDDL_REVISION, parts, byref(text), None))
        try:
            return text.value or ""
        finally:
            _kernel.LocalFree(text)

    @cache
    def _get_current_user() -> str:
        """Return the user as a descriptor spells it, which is an alias for a built-in account."""
        token, size, current_process = c_void_p(), c_ulong(), c_void_p(-1)
        token_user, descriptor = (c_void_p * 64)(), (c_void_p * 8)()
        _check_call(_advapi.OpenProcessToken(current_process, _TOKEN_QUERY, byref(token)))
        try:
            capacity = ctypes.sizeof(token_user)
            _check_call(_advapi.GetTokenInformation(token, _TOKEN_USER, token_user, capacity, byref(size)))
        finally:
            _kernel.CloseHandle(token)
        _check_call(_advapi.InitializeSecurityDescriptor(descriptor, 1))
        _check_call(_advapi.SetSecurityDescriptorOwner(descriptor, c_void_p(token_user[0]), 0))
        return _format_descriptor(descriptor, _OWNER).removeprefix("O:")

    def is_private(path: str, file_descriptor: int | None = None) -> bool:
        """Return whether no other user can modify `path`. A file cannot be replaced while it is open."""
        descriptor, parts = c_void_p(), _OWNER_AND_ACCESS_LIST
        if error := _advapi.GetNamedSecurityInfoW(path, _FILE_OBJECT, parts, None, None, None, None, byref(descriptor)):
            raise ctypes.WinError(error)
        try:
            return is_private_descriptor(_format_descriptor(descriptor, parts), _get_current_user())
        finally:
            _kernel.LocalFree(descriptor)

else:

    def is_private(path: str, file_descriptor: int | None = None) -> bool:
        """Return whether no other user can modify `path`, or the file that was opened there as `file_descriptor`."""
        status = os.stat(path if file_descriptor is None else file_descriptor)
        return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
