"""From a plan to live, removable hooks; and the step clock."""
