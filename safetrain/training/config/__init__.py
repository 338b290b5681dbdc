"""From YAML files and command-line overrides to validated dataclasses."""
