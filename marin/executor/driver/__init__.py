"""The process that the user starts: it records a launch, schedules its steps and shows their progress."""
