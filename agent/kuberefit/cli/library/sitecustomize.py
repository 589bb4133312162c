"""Fits the injected library into the path of each Python that starts in an engine's container.

Python imports this by its name, since the webhook has put its folder on PYTHONPATH. That hides the
image's own value, so an init container has written that into a file beside the folder, and
PYTHONPATH names the file in its place.

An image's tools may run on any Python, so this must stay quick, and keep to the syntax of 2.7.
"""

import os
import sys

_first = os.path.dirname(os.path.abspath(__file__))
_volume = os.path.dirname(_first)

# Give the image its PYTHONPATH back, for this process and for its children.
_entries = []
for _entry in os.environ.get("PYTHONPATH", "").split(os.pathsep):
    if os.path.dirname(_entry) == _volume and os.path.isfile(_entry):
        with open(_entry) as _file:
            _hidden = _file.read()
        _restored = _hidden.split(os.pathsep) if _hidden else []
        if _entry in sys.path:
            _at = sys.path.index(_entry)
            sys.path[_at : _at + 1] = map(os.path.abspath, _restored)
        _entries += _restored
    else:
        _entries.append(_entry)
os.environ["PYTHONPATH"] = os.pathsep.join(_entries)

# Where these lists are set, an engine loads no other plugin. SGLang takes an empty one as unset.
for _name in ("VLLM_PLUGINS", "SGLANG_PLUGINS"):
    _listed = os.environ.get(_name)
    _limits = bool(_listed) or (_listed == "" and _name == "VLLM_PLUGINS")
    if _limits and "kuberefit" not in str(_listed).split(","):
        os.environ[_name] = ",".join(filter(None, [_listed, "kuberefit"]))

# Run the image's own sitecustomize, which this one hides.
_at = sys.path.index(_first)
sys.path[:] = [_entry for _entry in sys.path if _entry != _first]
_this = sys.modules.pop(__name__)
try:
    __import__(__name__)
except ImportError as _error:
    if __name__ not in str(_error):
        raise
finally:
    sys.modules.setdefault(__name__, _this)

    # An image that has this very release keeps its own copy. Any other could not use the sidecar.
    (_record,) = (_name for _name in os.listdir(_first) if _name.endswith(".dist-info"))
    _has_release = any(os.path.isdir(os.path.join(_entry, _record)) for _entry in sys.path)
    if sys.version_info[:2] >= (3, 11) and not _has_release:
        sys.path.insert(_at, _first)
        _last = os.path.join(_volume, "last")
        for _name in sorted(os.listdir(_last)):
            # Added in any case, protobuf's extension could load under an image's older protobuf.
            _folder = _name.replace(".", os.sep)
            if not any(os.path.isdir(os.path.join(_entry, _folder)) for _entry in sys.path):
                sys.path.append(os.path.join(_last, _name))
