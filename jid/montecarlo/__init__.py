"""Studies of an experiment over random inputs."""
