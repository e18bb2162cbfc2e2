"""The configuration file: its types, its shorthand and its checks."""
