"""Recording a whole model inside the user's own process, and replaying its modules one at a time."""
