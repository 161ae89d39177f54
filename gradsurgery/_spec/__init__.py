"""From a file or a mapping to validated rules, with line numbers. Alone knows YAML and OmegaConf."""
