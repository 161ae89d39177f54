"""From measurements to events, pictures and panels."""
