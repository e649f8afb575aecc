"""The inference back ends. `interface` defines one, and `registry` selects one."""
