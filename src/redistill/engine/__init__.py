"""What runs a stage: the driver that resumes, logs, saves and stops. The stages themselves only compute."""
