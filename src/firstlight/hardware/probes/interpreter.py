"""Describes the interpreter, and locates the packages named in the arguments without importing them."""

import importlib.machinery
import importlib.util
import json
import os
import sys
import sysconfig


def package_folders(name: str) -> "list[str]":
    try:
        spec = importlib.util.find_spec(name)
    except Exception:
        return []
    if spec is None or spec.origin in (None, "namespace"):  # a bare folder is what an uninstall leaves behind
        return []
    return list(spec.submodule_search_locations or [os.path.dirname(spec.origin or "")])


def include_folder() -> str:
    # Debian's own scheme points under /usr/local, where the headers are not.
    scheme = sysconfig.get_default_scheme() if hasattr(sysconfig, "get_default_scheme") else "posix_prefix"
    return sysconfig.get_paths("posix_prefix" if scheme == "posix_local" else scheme)["include"]


if __name__ == "__main__":
    facts = {
        "version": ".".join(map(str, sys.version_info[:3])),
        "path": sys.path,
        "include": include_folder(),
        "suffixes": importlib.machinery.EXTENSION_SUFFIXES,
        "packages": {name: package_folders(name) for name in sys.argv[1:]},
        "done": True,
    }
    print("\nfirstlight-facts " + json.dumps(facts), flush=True)
