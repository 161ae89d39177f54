"""Every private name of torch that the package uses, a file for each subject. `tests/torch` pins each one."""
