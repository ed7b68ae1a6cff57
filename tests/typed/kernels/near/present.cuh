// Only `__has_include` names this file.
