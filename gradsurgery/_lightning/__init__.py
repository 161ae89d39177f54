"""The Lightning callback, live edits and dashboards. With `demos`, alone knows Lightning."""
